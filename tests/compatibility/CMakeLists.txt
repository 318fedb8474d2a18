# Built as a user's program is: pardev_program would let it see private headers.
add_executable(released_0_1 released_0_1.cc)
target_compile_options(released_0_1 PRIVATE ${pardev_test_flags})
target_link_libraries(released_0_1 PRIVATE pardev::pardev)
if(PARDEV_SANITIZER)
  target_link_libraries(released_0_1 PRIVATE pardev_sanitizer_settings)
endif()
set_target_properties(released_0_1 PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME Compatibility.Released_0_1 COMMAND released_0_1)
set_tests_properties(Compatibility.Released_0_1 PROPERTIES TIMEOUT 300)

if(TARGET training_loop)
  add_test(NAME TrainingLoopExample COMMAND training_loop)
  set_tests_properties(TrainingLoopExample PROPERTIES TIMEOUT 300)
endif()
