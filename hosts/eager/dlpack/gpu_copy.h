#ifndef PARDEV_HOSTS_EAGER_DLPACK_GPU_COPY_H_
#define PARDEV_HOSTS_EAGER_DLPACK_GPU_COPY_H_

#include <cstddef>

#include "absl/status/status.h"

namespace pardev::internal::dlpack {

// Copies on the calling thread's stream of that GPU, and blocks until done.
absl::Status CopyOnGpu(int ordinal, void* to, const void* from, size_t bytes);

}  // namespace pardev::internal::dlpack

#endif  // PARDEV_HOSTS_EAGER_DLPACK_GPU_COPY_H_
