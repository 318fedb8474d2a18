if(PARDEV_HAS_CUDA)
  target_sources(pardev_collectives PRIVATE
    cuda/cuda_backend.cc cuda/pointers.cc cuda/replica_stream.cc cuda/stream_use.cc
    cuda/work_share.cc)
  pardev_cuda_kernels(pardev_collectives cuda/reduce.cu)
else()
  target_sources(pardev_collectives PRIVATE cuda/absent.cc)
endif()
target_link_libraries(pardev_collectives PRIVATE pardev::cuda)
