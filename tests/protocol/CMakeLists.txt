# The verifier exits with 0 whatever it finds, so its report decides.

add_test(NAME ProtocolModel.Holds COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check)
set_tests_properties(ProtocolModel.Holds PROPERTIES
  PASS_REGULAR_EXPRESSION "errors: 0"
  FAIL_REGULAR_EXPRESSION "Search not completed;search depth too small")

function(pardev_broken_protocol macro finding)
  add_test(NAME ProtocolModel.Fails/${macro}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${macro})
  set_tests_properties(ProtocolModel.Fails/${macro} PROPERTIES
    PASS_REGULAR_EXPRESSION "pan:1: ${finding}")
endfunction()

pardev_broken_protocol(BREAK_ARRIVE_WHEN_CLOSED "assertion violated")
pardev_broken_protocol(BREAK_LEAVE_ON_TIMEOUT "assertion violated")
pardev_broken_protocol(BREAK_NO_DEPARTURE "assertion violated")
pardev_broken_protocol(BREAK_NO_WAKE_ON_ABORT "invalid end state")
pardev_broken_protocol(BREAK_ONE_SLOT "(assertion violated|invalid end state)")
