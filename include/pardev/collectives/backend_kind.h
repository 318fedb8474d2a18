#ifndef PARDEV_COLLECTIVES_BACKEND_KIND_H_
#define PARDEV_COLLECTIVES_BACKEND_KIND_H_

#include <cstdint>

#include "absl/strings/string_view.h"

namespace pardev {

// What moves the data of collectives. docs/parallel-device.md has the choice.
enum class BackendKind : uint8_t {
  // Host memory, between threads or the processes of one host. Tensors that
  // live elsewhere are copied there and back.
  kSharedMemory,
  // Our own kernels, for GPUs that reach each other's memory. One may repeat.
  kCuda,
  // NCCL, for distinct GPUs.
  kNccl,
  // MPI, between processes. Like kSharedMemory, it works on host memory.
  kMpi,
};

// "shared_memory", "cuda", "nccl" or "mpi", as Communicator::backend says.
absl::string_view BackendName(BackendKind kind);

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_BACKEND_KIND_H_
