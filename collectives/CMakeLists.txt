pardev_library(collectives
  SOURCES agreement.cc backend.cc backend_kind.cc blocks.cc call.cc communicator.cc
          communicator_factory.cc communicator_lists.cc communicator_set.cc dtype.cc
          endpoint.cc endpoint_split.cc endpoint_transfers.cc file_store.cc
          local_barrier.cc local_group.cc mailboxes.cc process_group.cc rank_table.cc
          reduction.cc rendezvous.cc started_calls.cc tensor_spec.cc
          shared_memory/shared_memory_backend.cc
  PUBLIC pardev::device_thread absl::inlined_vector absl::span
  PRIVATE absl::cleanup absl::fixed_array hwy::hwy)

include(distributed/Distributed.cmake)
include(cuda/Cuda.cmake)
include(shared_memory/Kernels.cmake)
include(local_processes/LocalProcesses.cmake)
include(mpi/Mpi.cmake)
include(nccl/Nccl.cmake)
