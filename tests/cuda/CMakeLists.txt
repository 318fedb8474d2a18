pardev_gpu_test(cuda_layer_test SOURCES layer_test.cc KERNELS test_kernels.cu)
# Only the program that links the double can test it.
target_sources(cuda_layer_test PRIVATE double_test.cc)
target_compile_options(cuda_layer_test PRIVATE -O0)

add_test(NAME Double.AViolationFailsTheTest
  COMMAND cuda_layer_test --gtest_also_run_disabled_tests
          --gtest_filter=*LeavesAViolation)
set_tests_properties(Double.AViolationFailsTheTest PROPERTIES
  PASS_REGULAR_EXPRESSION "FAILED  \\] Double.DISABLED_LeavesAViolation")
