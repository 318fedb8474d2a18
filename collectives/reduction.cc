#include "pardev/collectives/reduction.h"

#include <cstddef>
#include <iterator>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/dtype.h"

namespace pardev {

absl::string_view ReductionName(Reduction reduction) {
  static constexpr absl::string_view kNames[] = {"sum",  "prod", "min", "max",
                                                 "mean", "and",  "or",  "xor"};
  const auto index = static_cast<size_t>(reduction);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

absl::Status CheckReduction(Reduction reduction, DType dtype) {
  const bool defined =
      IsComplex(dtype)
          ? reduction <= Reduction::kProd || reduction == Reduction::kMean
          : IsData(dtype) && reduction <= Reduction::kXor &&
                !(reduction >= Reduction::kAnd && IsFloat(dtype)) &&
                !(reduction == Reduction::kMean && dtype == DType::kBool);
  if (defined) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the reduction \"", ReductionName(reduction), "\" is not defined on ",
      DTypeName(dtype), "; cast the values",
      IsFloat8(dtype) ? " to a wider float" : ", or choose another reduction"));
}

}  // namespace pardev
