#include "pardev/collectives/tensor_spec.h"

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {

std::string ShapeString(absl::Span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kMaxRank), ", "),
                      shape.size() > kMaxRank ? ", ...]" : "]");
}

absl::StatusOr<int64_t> ElementCount(absl::Span<const int64_t> shape) {
  if (shape.size() > kMaxRank) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a shape has ", shape.size(), " dimensions; the limit is ", kMaxRank));
  }
  int64_t nonzero_product = 1;
  bool empty = false;
  for (const int64_t dimension : shape) {
    if (dimension < 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the shape ", ShapeString(shape), " has a negative dimension"));
    }
    if (dimension == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(nonzero_product, dimension,
                                      &nonzero_product) ||
               nonzero_product > kMaxElements) {
      return absl::InvalidArgumentError(
          absl::StrCat("the shape ", ShapeString(shape),
                       " is past the limit of 2^48 elements"));
    }
  }
  return empty ? 0 : nonzero_product;
}

absl::StatusOr<size_t> TensorSpec::ByteSize() const {
  if (!HasBytes(dtype)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a tensor of dtype ", DTypeName(dtype), " has no bytes",
        dtype == DType::kResource ? "; read the variable first" : ""));
  }
  PARDEV_ASSIGN_OR_RETURN(const int64_t count, ElementCount(shape));
  return static_cast<size_t>(count) * ElementSize(dtype);
}

std::string TensorSpec::ToString() const {
  return absl::StrCat(DTypeName(dtype), ShapeString(shape));
}

}  // namespace pardev
