#ifndef PARDEV_COLLECTIVES_REDUCTION_H_
#define PARDEV_COLLECTIVES_REDUCTION_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/dtype.h"

namespace pardev {

// How a collective combines one value per rank.
//
// 16-bit floats accumulate in float32 and round once. A float mean is the sum
// divided by the number of ranks. Integer sums and products wrap; an integer
// mean is exact and truncates toward zero. Min and max propagate NaN, and put
// -0 below +0. A NaN that comes of combining values is the positive quiet one.
// On bool, sum and max mean "or", and product and min mean "and".
//
// Complex numbers have a sum, a mean and a product, which is (ac - bd) + (ad +
// bc)i with each term rounded. The 8-bit floats have no reduction. No result
// depends on a thread's rounding mode, or on its flushing of subnormals.
//
// A float mean is infinite if its sum overflows float32, or float64 for that
// type.
enum class Reduction : uint8_t {
  kSum,
  kProd,
  kMin,
  kMax,
  kMean,  // Not for bool.
  kAnd,   // This and the next two are bitwise, and not for floats.
  kOr,
  kXor,
};

inline constexpr Reduction kReductions[] = {
    Reduction::kSum,  Reduction::kProd, Reduction::kMin, Reduction::kMax,
    Reduction::kMean, Reduction::kAnd,  Reduction::kOr,  Reduction::kXor};

// "sum", "prod" and so on.
absl::string_view ReductionName(Reduction reduction);

// INVALID_ARGUMENT unless `reduction` is defined on `dtype`.
absl::Status CheckReduction(Reduction reduction, DType dtype);

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_REDUCTION_H_
