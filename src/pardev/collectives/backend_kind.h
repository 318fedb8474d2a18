#ifndef PARDEV_COLLECTIVES_BACKEND_KIND_H_
#define PARDEV_COLLECTIVES_BACKEND_KIND_H_

#include <cstdint>

#include "absl/strings/string_view.h"

namespace pardev {

// What moves the data of collectives. docs/backends.md compares them.
enum class BackendKind : uint8_t {
  // Host memory. Tensors that live elsewhere are copied there and back.
  kSharedMemory,
  // Our own kernels, for GPUs that reach each other's memory. One may repeat.
  kCuda,
  // NCCL, for distinct GPUs.
  kNccl,
};

// "shared_memory", "cuda" or "nccl", as Communicator::backend says.
absl::string_view BackendName(BackendKind kind);

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_BACKEND_KIND_H_
