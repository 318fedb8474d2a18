add_library(random_program STATIC random_program.cc)
pardev_set_options(random_program)
pardev_set_test_options(random_program)
target_link_libraries(random_program PUBLIC pardev::eager PRIVATE GTest::gmock)

# Each program that links the failure suite says on which devices it runs.
pardev_test_suite(failure_suite
  SOURCES errors_test.cc fixture.cc groups_test.cc started_test.cc waiting_test.cc
  LIBRARIES random_program absl::cord)

pardev_test(parallel_device_test
  SOURCES cpu_layouts.cc process_state_test.cc process_test.cc tensors_test.cc
          trace_test.cc
  LIBRARIES failure_suite nlohmann_json::nlohmann_json)
string(COMPARE NOTEQUAL "${PARDEV_SANITIZER}" "" sanitized)
set_source_files_properties(process_test.cc PROPERTIES
  COMPILE_DEFINITIONS PARDEV_TESTS_ARE_SANITIZED=${sanitized})

if(PARDEV_HAS_CUDA)
  pardev_gpu_test(gpu_parallel_device_test SOURCES gpu_test.cc LIBRARIES failure_suite)
endif()
