pardev_library(collectives
  SOURCES agreement.cc backend.cc call.cc communicator.cc dtype.cc endpoint.cc
          group.cc mailboxes.cc reduction.cc rendezvous.cc roster.cc
          team.cc tensor_spec.cc shared_memory/shared_memory_backend.cc
  HEADERS communicator.h dtype.h float16.h reduction.h tensor_spec.h
  PUBLIC pardev::device_thread absl::inlined_vector absl::span
  PRIVATE absl::fixed_array hwy::hwy)

include(shared_memory/Kernels.cmake)
include(nccl/Nccl.cmake)
