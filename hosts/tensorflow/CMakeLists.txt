if(PARDEV_HAS_CUDA)
  set(gpu_source cuda_device.cc)
else()
  set(gpu_source no_cuda.cc)
endif()

# Builds without TensorFlow: c_api.cc finds its functions at run time.
pardev_library(tensorflow
  SOURCES adapter.cc c_api.cc collective.cc component.cc custom_ops.cc
          gpu_handover.cc op_traits.cc parallel_handle.cc proto_message.cc
          registration.cc replica_runner.cc shortcuts.cc tensorflow_device.cc
          ${gpu_source}
  PUBLIC pardev::parallel_device
  PRIVATE absl::cleanup pardev::cuda)
