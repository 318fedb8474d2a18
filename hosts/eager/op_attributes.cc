#include "hosts/eager/op_attributes.h"

#include <bitset>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "hosts/eager/elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal {
namespace {

absl::StatusOr<size_t> ResolveAxis(int64_t axis, const Shape& shape) {
  const auto rank = static_cast<int64_t>(shape.size());
  if (axis < -rank || axis >= rank) {
    return absl::InvalidArgumentError(
        absl::StrCat("the shape ", ShapeString(shape), " has no axis ", axis));
  }
  return static_cast<size_t>(axis < 0 ? axis + rank : axis);
}

template <typename From>
ElementBytes ToElement(From value, DType dtype) {
  return VisitDType(dtype, [value]<typename To>(To) {
    const To element = elements::Cast<To>(value);
    ElementBytes bytes = {};
    std::memcpy(bytes.data(), &element, sizeof(element));
    return bytes;
  });
}

}  // namespace

absl::StatusOr<ReducedAxes> ParseAxes(const Attributes& attributes,
                                      const Shape& shape) {
  std::bitset<kMaxRank> reduced;
  if (attributes.Find("axes") == nullptr) {
    reduced.set();
  } else {
    PARDEV_ASSIGN_OR_RETURN(const Shape axes, attributes.Get<Shape>("axes"));
    for (const int64_t axis : axes) {
      PARDEV_ASSIGN_OR_RETURN(const size_t index, ResolveAxis(axis, shape));
      if (reduced[index]) {
        return absl::InvalidArgumentError(absl::StrCat(
            "the axes ", ShapeString(axes), " name axis ", index, " twice"));
      }
      reduced.set(index);
    }
  }
  ReducedAxes result;
  for (size_t index = 0; index < shape.size(); ++index) {
    if (reduced[index]) {
      result.kept.push_back(1);
      result.count *= shape[index];
    } else {
      result.kept.push_back(shape[index]);
      result.dropped.push_back(shape[index]);
    }
  }
  return result;
}

absl::StatusOr<size_t> ParseAxis(const Attributes& attributes,
                                 const Shape& shape) {
  PARDEV_ASSIGN_OR_RETURN(const int64_t axis,
                          attributes.GetOr<int64_t>("axis", -1));
  return ResolveAxis(axis, shape);
}

absl::StatusOr<TensorSpec> ParseSpec(const Attributes& attributes) {
  TensorSpec spec;
  PARDEV_ASSIGN_OR_RETURN(spec.dtype,
                          attributes.GetOr("dtype", DType::kFloat32));
  PARDEV_ASSIGN_OR_RETURN(spec.shape, attributes.GetOr("shape", Shape()));
  return spec;
}

absl::StatusOr<ElementBytes> ParseFillValue(const Attributes& attributes,
                                            DType dtype) {
  if (const Attribute* value = attributes.Find("value")) {
    if (const auto* integer = value->As<int64_t>()) {
      return ToElement(*integer, dtype);
    }
    if (const auto* flag = value->As<bool>()) return ToElement(*flag, dtype);
  }
  PARDEV_ASSIGN_OR_RETURN(const double number, attributes.Get<double>("value"));
  return ToElement(number, dtype);
}

absl::StatusOr<MatMulSizes> ParseMatMul(const Attributes& attributes,
                                        const TensorSpec& a,
                                        const TensorSpec& b) {
  PARDEV_ASSIGN_OR_RETURN(const bool transpose_a,
                          attributes.GetOr("transpose_a", false));
  PARDEV_ASSIGN_OR_RETURN(const bool transpose_b,
                          attributes.GetOr("transpose_b", false));
  const bool matrices = a.shape.size() == 2 && b.shape.size() == 2;
  if (!matrices ||
      a.shape[transpose_a ? 0 : 1] != b.shape[transpose_b ? 1 : 0]) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot multiply ", a.ToString(), transpose_a ? " transposed" : "",
        " by ", b.ToString(), transpose_b ? " transposed" : "",
        matrices ? ": the inner dimensions differ"
                 : ": both must be matrices"));
  }
  return MatMulSizes{.transpose_a = transpose_a,
                     .transpose_b = transpose_b,
                     .m = a.shape[transpose_a ? 1 : 0],
                     .k = a.shape[transpose_a ? 0 : 1],
                     .n = b.shape[transpose_b ? 0 : 1]};
}

absl::StatusOr<ops::RandomOptions> ParseRandom(const Attributes& attributes,
                                               DType dtype) {
  ops::RandomOptions options;
  PARDEV_ASSIGN_OR_RETURN(options.seed, attributes.GetOr<int64_t>("seed", 0));
  PARDEV_ASSIGN_OR_RETURN(options.stream,
                          attributes.GetOr<int64_t>("stream", 0));
  PARDEV_ASSIGN_OR_RETURN(options.offset,
                          attributes.GetOr<int64_t>("offset", 0));
  PARDEV_ASSIGN_OR_RETURN(options.minval, attributes.GetOr("minval", 0.0));
  PARDEV_ASSIGN_OR_RETURN(options.maxval, attributes.GetOr("maxval", 1.0));
  if (options.offset < 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the offset must not be negative, but is ", options.offset));
  }
  if (dtype == DType::kFloat32) {
    options.minval = static_cast<float>(options.minval);
    options.maxval = static_cast<float>(options.maxval);
  }
  const double width = options.maxval - options.minval;
  if (!std::isfinite(width) || width <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the range from minval to maxval must be finite and not "
                     "empty, but is [",
                     options.minval, ", ", options.maxval, ")"));
  }
  return options;
}

absl::StatusOr<ops::MomentumOptions> ParseMomentum(
    const Attributes& attributes) {
  ops::MomentumOptions options;
  PARDEV_ASSIGN_OR_RETURN(options.learning_rate,
                          attributes.Get<double>("learning_rate"));
  PARDEV_ASSIGN_OR_RETURN(options.momentum, attributes.GetOr("momentum", 0.0));
  PARDEV_ASSIGN_OR_RETURN(options.synchronized,
                          attributes.GetOr("synchronized", false));
  if (!std::isfinite(options.learning_rate) ||
      !std::isfinite(options.momentum)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the learning rate and the momentum must be finite, but are ",
        options.learning_rate, " and ", options.momentum));
  }
  return options;
}

}  // namespace pardev::internal
