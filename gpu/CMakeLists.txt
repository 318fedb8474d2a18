if(PARDEV_HAS_CUDA)
  pardev_library(cuda
    SOURCES buffer.cc device.cc driver.cc event.cc kernel_list.cc launch.cc
            launch_counts.cc pinned.cc runtime.cc stream.cc transfer.cc waiting.cc
    PUBLIC pardev::device_thread
    PRIVATE absl::inlined_vector $<BUILD_INTERFACE:CUDA::cudart_static>
            $<INSTALL_INTERFACE:pardev::cudart>)
  # For the other folders. No installed header needs CUDA's.
  target_include_directories(pardev_cuda SYSTEM PUBLIC
    "$<BUILD_INTERFACE:${CUDAToolkit_INCLUDE_DIRS}>")
else()
  pardev_library(cuda SOURCES absent.cc PUBLIC pardev::device_thread)
endif()
