#ifndef PARDEV_HOSTS_TENSORFLOW_CUSTOM_OPS_H_
#define PARDEV_HOSTS_TENSORFLOW_CUSTOM_OPS_H_

#include "absl/status/status.h"

namespace pardev::internal::tf {

inline constexpr char kCollectiveOp[] = "PardevCollective";
// Unfilled bytes from a GPU's allocator, which the C API has no call for.
inline constexpr char kAllocateOp[] = "PardevAllocate";

// Defines the "Pardev..." ops in TensorFlow, and the kernels of these two.
// The first call settles the outcome.
absl::Status RegisterCustomOps();

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_CUSTOM_OPS_H_
