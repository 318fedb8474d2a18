#ifndef PARDEV_TRAINING_SCHEDULE_H_
#define PARDEV_TRAINING_SCHEDULE_H_

#include <cstdint>

#include "absl/status/statusor.h"

namespace pardev {

// How the learning rate changes with the step. A schedule has no state, so a
// resumed run needs only its step.
struct Schedule {
  enum class Decay : uint8_t {
    kNone,
    // These two reach `decay_to` after `decay_steps`, and stay there.
    kLinear,
    kCosine,
    // These two multiply by `decay_to` every `decay_steps`: smoothly, or at
    // once.
    kExponential,
    kStaircase,
  };

  // The `rate_scale` of `step`, counted from 0. INVALID_ARGUMENT for a negative
  // step, or for a field that is out of range.
  absl::StatusOr<double> At(int64_t step) const;

  // The scale first rises as (step + 1) / warmup_steps. Then the decay begins.
  int64_t warmup_steps = 0;
  Decay decay = Decay::kNone;
  // Positive, if there is a decay.
  int64_t decay_steps = 0;
  // From 0 to 1.
  double decay_to = 0;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_SCHEDULE_H_
