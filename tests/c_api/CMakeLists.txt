pardev_program(c_api_test
  SOURCES arguments_test.c communicator_test.c device_test.c file_test.c main.c
          ${PROJECT_SOURCE_DIR}/examples/file_system_plugin.c
  LIBRARIES pardev::c Threads::Threads)
target_compile_options(c_api_test PRIVATE -O0)
set_target_properties(c_api_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME CApi COMMAND c_api_test)
set_tests_properties(CApi PROPERTIES TIMEOUT 120)
