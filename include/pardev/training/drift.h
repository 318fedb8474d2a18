// Finds and mends replicas whose copies of a variable have come to differ.
// These are collectives, and block. Every replica passes the same variables in
// the same order.

#ifndef PARDEV_TRAINING_DRIFT_H_
#define PARDEV_TRAINING_DRIFT_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

struct Drift {
  // The lowest rank of the largest group of replicas that agree.
  int reference = 0;
  // The ranks that differ from it, in order. Empty if all agree.
  std::vector<int> ranks;
};

// Compares a 64-bit fingerprint of the variables' bits, which costs one read of
// them and 8 bytes of traffic per replica. It never misses a change to a single
// element. Every replica gets the same result.
absl::StatusOr<Drift> FindDrift(Replica& replica,
                                absl::Span<const Tensor> variables);
absl::StatusOr<Drift> FindDrift(ParallelDevice& device,
                                absl::Span<const Tensor> variables);

// Gives every replica the values that `root` has. After a failure no variable
// has changed, on any replica.
absl::Status BroadcastVariables(Replica& replica,
                                absl::Span<const Tensor> variables,
                                int root = 0);
absl::Status BroadcastVariables(ParallelDevice& device,
                                absl::Span<const Tensor> variables,
                                int root = 0);

}  // namespace pardev

#endif  // PARDEV_TRAINING_DRIFT_H_
