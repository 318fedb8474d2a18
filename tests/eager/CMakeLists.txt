pardev_test(eager_test
  SOURCES allocator_test.cc context_test.cc dtypes_test.cc matmul_test.cc ops_test.cc
          parallel_test.cc tensorflow_behaviour_test.cc variable_test.cc
  LIBRARIES pardev::eager hwy::hwy gomp)

if(PARDEV_HAS_CUDA)
  pardev_gpu_test(eager_gpu_test
    SOURCES gpu_device_test.cc gpu_ops_test.cc
    LIBRARIES pardev::eager pardev::training)
endif()

pardev_test(dlpack_test SOURCES dlpack_test.cc LIBRARIES pardev::eager)
if(PARDEV_HAS_CUDA)
  pardev_gpu_test(dlpack_gpu_test SOURCES dlpack_gpu_test.cc LIBRARIES pardev::eager)
endif()
