#ifndef PARDEV_COLLECTIVES_COMBINE_INTEGERS_H_
#define PARDEV_COLLECTIVES_COMBINE_INTEGERS_H_

#include <type_traits>

#include "pardev/collectives/reduction.h"

namespace pardev::internal {

// One step of any reduction but the mean, for CPUs and GPUs. A product wraps.
// For a sum, T must be unsigned or wide enough.
template <Reduction kReduction, typename T>
constexpr T CombineIntegers(T a, T b) {
  if constexpr (kReduction == Reduction::kSum) {
    return a + b;
  } else if constexpr (kReduction == Reduction::kProd) {
    // Anything narrower than unsigned would be promoted to int.
    using Unsigned = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
    return static_cast<T>(static_cast<Unsigned>(a) * static_cast<Unsigned>(b));
  } else if constexpr (kReduction == Reduction::kMin) {
    return b < a ? b : a;
  } else if constexpr (kReduction == Reduction::kMax) {
    return a < b ? b : a;
  } else if constexpr (kReduction == Reduction::kAnd) {
    return a & b;
  } else if constexpr (kReduction == Reduction::kOr) {
    return a | b;
  } else {
    return a ^ b;
  }
}

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_COMBINE_INTEGERS_H_
