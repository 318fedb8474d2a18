pardev_library(collectives
  SOURCES agreement.cc backend.cc backend_kind.cc call.cc communicator.cc dtype.cc endpoint.cc
          group.cc local_barrier.cc mailboxes.cc process_group.cc reduction.cc rendezvous.cc roster.cc
          team.cc team_maker.cc tensor_spec.cc shared_memory/shared_memory_backend.cc
  PUBLIC pardev::device_thread absl::inlined_vector absl::span
  PRIVATE absl::cleanup absl::fixed_array hwy::hwy)

include(distributed/Distributed.cmake)
include(cuda/Cuda.cmake)
include(shared_memory/Kernels.cmake)
include(mpi/Mpi.cmake)
include(nccl/Nccl.cmake)
