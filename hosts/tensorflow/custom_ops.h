#ifndef PARDEV_HOSTS_TENSORFLOW_CUSTOM_OPS_H_
#define PARDEV_HOSTS_TENSORFLOW_CUSTOM_OPS_H_

#include "absl/status/status.h"

namespace pardev::internal::tf {

inline constexpr char kCollectiveOp[] = "PardevCollective";

// Defines the "Pardev..." ops in TensorFlow, and the kernel that runs a
// collective inside a function. The first call settles the outcome.
absl::Status RegisterCustomOps();

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_CUSTOM_OPS_H_
