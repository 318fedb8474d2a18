#ifndef PARDEV_GPU_PINNED_H_
#define PARDEV_GPU_PINNED_H_

#include <cstddef>

#include "absl/status/statusor.h"

namespace pardev::internal::cuda {

// Uninitialized host memory, on cache lines of its own, that every GPU reaches
// at this same address. It is never freed, since that waits for every GPU. Some
// GPU must be current.
absl::StatusOr<void*> AllocatePinned(size_t bytes);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_PINNED_H_
