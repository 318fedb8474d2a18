# Only NCCL's header is needed to build. The library is loaded at run time.
if(PARDEV_HAS_CUDA)
  find_path(PARDEV_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()

if(PARDEV_HAS_CUDA AND PARDEV_NCCL_INCLUDE_DIR)
  target_sources(pardev_collectives PRIVATE
    nccl/channel.cc nccl/clique.cc nccl/clique_backend.cc nccl/comm_pair.cc
    nccl/deadline.cc nccl/work_tracker.cc nccl/library.cc nccl/connection.cc
    nccl/message.cc nccl/op_builder.cc nccl/nccl_factory.cc nccl/operation.cc
    nccl/process_backend.cc nccl/reconnect.cc nccl/launch_order.cc)
  target_include_directories(pardev_collectives SYSTEM PRIVATE
    ${PARDEV_NCCL_INCLUDE_DIR})
  pardev_cuda_kernels(pardev_collectives nccl/divide.cu)
else()
  target_sources(pardev_collectives PRIVATE nccl/no_nccl.cc)
endif()
