if(NOT TARGET file_system_plugin)
  return()
endif()

pardev_test(file_system_test
  SOURCES block_cache_test.cc conformance_test.cc plugin_test.cc
  LIBRARIES pardev::io)
target_compile_definitions(file_system_test PRIVATE
  PARDEV_EXAMPLE_PLUGIN="$<TARGET_FILE:file_system_plugin>")
add_dependencies(file_system_test file_system_plugin)

# The conformance suite again, on each object store.
foreach(server IN ITEMS minio seaweedfs fake_gcs gcs_emulator)
  if(PARDEV_SANITIZER AND server MATCHES "seaweedfs|gcs_emulator")
    continue()  # They reach no more of the library than the other two.
  endif()
  add_test(NAME ObjectStore.${server} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/servers.py
    ${server} $<TARGET_FILE:file_system_test> --gtest_filter=*ConformanceTest*)
  set_tests_properties(ObjectStore.${server} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endforeach()
