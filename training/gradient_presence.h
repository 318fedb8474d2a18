// What replicas tell each other before they reduce gradients. It travels
// between the hosts' threads, so none waits for its GPU. These are collectives.

#ifndef PARDEV_TRAINING_GRADIENT_PRESENCE_H_
#define PARDEV_TRAINING_GRADIENT_PRESENCE_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::internal {

struct GradientPresence {
  // Whether there is a gradient, for each variable.
  std::vector<bool> present;
  int64_t examples = 0;
  // The batches that wait to enter running statistics. Replicas with different
  // numbers of them would drift apart, so the exchange then fails.
  int64_t blends = 0;
};

// That of all replicas together. One exchange, if some replica has every
// gradient.
absl::StatusOr<GradientPresence> ReduceGradientPresence(Replica& replica,
                                                        GradientPresence own);

// Whether all replicas have the same low 48 bits of `value`.
absl::StatusOr<bool> AllAgree(Replica& replica, uint64_t value);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_GRADIENT_PRESENCE_H_
