pardev_gpu_test(cuda_layer_test SOURCES layer_test.cc KERNELS test_kernels.cu)
# Only the program that links the double can test it.
target_sources(cuda_layer_test PRIVATE double_test.cc)
pardev_set_test_options(cuda_layer_test)

add_test(NAME Double.AViolationFailsTheTest
  COMMAND cuda_layer_test --gtest_also_run_disabled_tests
          --gtest_filter=*LeavesAViolation)
set_tests_properties(Double.AViolationFailsTheTest PROPERTIES
  PASS_REGULAR_EXPRESSION "FAILED  \\] Double.DISABLED_LeavesAViolation")

# The benchmarks check their sums. Against the double, their times mean nothing.
if(TARGET pardev_gpu_bench_objects)
  pardev_program_on_double(pardev_gpu_bench_on_double
    LIBRARIES pardev_gpu_bench_objects)
  foreach(benchmark repeated nccl)
    add_test(NAME GpuBench.${benchmark}
      COMMAND pardev_gpu_bench_on_double ${benchmark} 1024 2)
    set_tests_properties(GpuBench.${benchmark} PROPERTIES
      FAIL_REGULAR_EXPRESSION "violation" TIMEOUT 300)
  endforeach()

  pardev_program_on_double(runner_subject SOURCES runner_subject.cc
    LIBRARIES pardev_gpu_test_main)
  pardev_set_test_options(runner_subject)
  add_test(NAME GpuBundle.Runner COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_runner
    $<TARGET_FILE:pardev_gpu_bench_on_double> $<TARGET_FILE:runner_subject>)
endif()
