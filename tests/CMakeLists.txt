find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Declares a GoogleTest program. Test code is not optimized: it compiles several
# times as fast, and the time goes into the library.
function(pardev_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  pardev_program(${name} SOURCES ${arg_SOURCES}
    LIBRARIES ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(device_thread)
add_subdirectory(collectives)
add_subdirectory(parallel_device)
add_subdirectory(eager)
add_subdirectory(fault_model)
if(NOT PARDEV_SANITIZER)  # The model is the same in every preset.
  add_subdirectory(protocol)
endif()
add_subdirectory(training)
