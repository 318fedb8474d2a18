pardev_gpu_test(nccl_failure_test DOUBLE_ONLY
  SOURCES failure_test.cc LIBRARIES pardev::collectives)
target_include_directories(nccl_failure_test_objects SYSTEM PRIVATE
  ${PARDEV_NCCL_INCLUDE_DIR})
