#include "pardev/training/schedule.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/float_mode.h"

namespace pardev {

absl::StatusOr<double> Schedule::At(int64_t step) const {
  const internal::DefaultFloatMode default_mode;
  if (step < 0 || warmup_steps < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the step and warmup_steps must not be negative, but are ",
                     step, " and ", warmup_steps));
  }
  if (decay != Decay::kNone &&
      !(decay_steps > 0 && decay_to >= 0 && decay_to <= 1)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "decay_steps must be positive and decay_to from 0 to 1, but they are ",
        decay_steps, " and ", decay_to));
  }
  if (step < warmup_steps) {
    return static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  }
  if (decay == Decay::kNone) return 1.0;
  const double periods = static_cast<double>(step - warmup_steps) /
                         static_cast<double>(decay_steps);
  const double done = std::min(periods, 1.0);
  switch (decay) {
    case Decay::kLinear:
      return std::lerp(1.0, decay_to, done);
    case Decay::kCosine:
      return std::lerp(1.0, decay_to,
                       (1 - std::cos(std::numbers::pi * done)) / 2);
    case Decay::kExponential:
      return std::pow(decay_to, periods);
    case Decay::kStaircase:
      return std::pow(decay_to, std::floor(periods));
    default:
      return absl::InvalidArgumentError("there is no such decay");
  }
}

}  // namespace pardev
