pardev_gpu_test(nccl_backend_test SOURCES backend_test.cc LIBRARIES conformance_suite)
string(COMPARE NOTEQUAL "${PARDEV_SANITIZER}" "" sanitized)
set_source_files_properties(backend_test.cc PROPERTIES
  COMPILE_DEFINITIONS PARDEV_TESTS_ARE_SANITIZED=${sanitized})

target_include_directories(nccl_backend_test_objects SYSTEM PRIVATE
  ${PARDEV_NCCL_INCLUDE_DIR})

pardev_gpu_test(nccl_failure_test DOUBLE_ONLY
  SOURCES cost_test.cc failure_test.cc hazards_test.cc LIBRARIES pardev::eager)
target_include_directories(nccl_failure_test_objects SYSTEM PRIVATE
  ${PARDEV_NCCL_INCLUDE_DIR})

pardev_gpu_test(nccl_processes_test
  SOURCES processes_test.cc LIBRARIES pardev::collectives)
