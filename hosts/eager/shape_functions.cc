#include "hosts/eager/shape_functions.h"

#include <cstddef>
#include <optional>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "hosts/eager/broadcast.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal {

absl::Status CheckArithmetic(DType dtype) {
  if (IsArithmetic(dtype)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the dtype must be float32, float64, int32 or int64, but is ",
      DTypeName(dtype), "; use Cast"));
}

absl::Status CheckFloat(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kFloat64) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the dtype must be float32 or float64, but is ",
                   DTypeName(dtype), "; use Cast"));
}

namespace shapes {
namespace {

Result One(DType dtype, const Shape& shape) {
  Result result(absl::in_place);
  result->push_back({dtype, shape});
  return result;
}

absl::Status Mismatch(Inputs inputs, absl::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(
      inputs[0].ToString(), " and ", inputs[1].ToString(), " ", problem));
}

absl::Status CheckSameDType(Inputs inputs) {
  if (inputs[0].dtype == inputs[1].dtype) return absl::OkStatus();
  return Mismatch(inputs, "differ in dtype; use Cast");
}

// For an op that converts or compares elements of any type.
absl::Status CheckComputable(DType dtype) {
  if (!IsComplex(dtype) && !IsFloat8(dtype)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(DTypeName(dtype),
                   " can be stored, gathered and passed to collectives, but "
                   "this op cannot compute on it"));
}

absl::Status CheckInteger(const TensorSpec& spec, absl::string_view what) {
  if (spec.dtype >= DType::kInt8 && spec.dtype <= DType::kUint64) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(what, " must be integers, but are ", spec.ToString()));
}

absl::Status CheckGradient(const TensorSpec& gradient,
                           const TensorSpec& result) {
  if (gradient == result) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the gradient must be ",
                                                 result.ToString(), ", but is ",
                                                 gradient.ToString()));
}

Result Broadcast(Inputs inputs, DType dtype) {
  PARDEV_RETURN_IF_ERROR(CheckSameDType(inputs));
  if (inputs[0].shape == inputs[1].shape) return One(dtype, inputs[0].shape);
  const std::optional<Shape> shape =
      BroadcastShape(inputs[0].shape, inputs[1].shape);
  if (!shape) return Mismatch(inputs, "do not broadcast to one shape");
  return One(dtype, *shape);
}

}  // namespace

Result Arithmetic(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(inputs[0].dtype));
  return Broadcast(inputs, inputs[0].dtype);
}

Result Equal(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckComputable(inputs[0].dtype));
  return Broadcast(inputs, DType::kBool);
}

Result Like(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckComputable(inputs[0].dtype));
  return One(inputs[0].dtype, inputs[0].shape);
}

Result Unary(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(inputs[0].dtype));
  return Like(attributes, inputs);
}

Result FloatUnary(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckFloat(inputs[0].dtype));
  return Like(attributes, inputs);
}

Result ReluGrad(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckGradient(inputs[0], inputs[1]));
  return Unary(attributes, inputs);
}

Result Cast(const Attributes& attributes, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const DType dtype, attributes.Get<DType>("dtype"));
  if (dtype != inputs[0].dtype) {
    PARDEV_RETURN_IF_ERROR(CheckComputable(inputs[0].dtype));
    PARDEV_RETURN_IF_ERROR(CheckComputable(dtype));
  }
  return One(dtype, inputs[0].shape);
}

Result MatMul(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(inputs[0].dtype));
  PARDEV_RETURN_IF_ERROR(CheckSameDType(inputs));
  PARDEV_ASSIGN_OR_RETURN(const MatMulSizes sizes,
                          ParseMatMul(attributes, inputs[0], inputs[1]));
  return One(inputs[0].dtype, {sizes.m, sizes.n});
}

Result Sum(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(inputs[0].dtype));
  PARDEV_ASSIGN_OR_RETURN(const ReducedAxes axes,
                          ParseAxes(attributes, inputs[0].shape));
  PARDEV_ASSIGN_OR_RETURN(const bool keep_dims,
                          attributes.GetOr("keep_dims", false));
  return One(inputs[0].dtype, keep_dims ? axes.kept : axes.dropped);
}

Result Mean(const Attributes& attributes, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(TensorSpecs result, Sum(attributes, inputs));
  if (!IsFloat(inputs[0].dtype) && absl::c_linear_search(inputs[0].shape, 0) &&
      !absl::c_linear_search(result[0].shape, 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no integer mean over an empty axis of ",
                     inputs[0].ToString()));
  }
  return result;
}

Result SumLike(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(inputs[0].dtype));
  if (BroadcastShape(inputs[0].shape, inputs[1].shape) != inputs[0].shape) {
    return Mismatch(inputs,
                    "do not fit: the second must broadcast to the first");
  }
  return One(inputs[0].dtype, inputs[1].shape);
}

Result SumGrad(const Attributes& attributes, Inputs inputs) {
  const TensorSpec& gradient = inputs[0];
  const TensorSpec& x = inputs[1];
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(x.dtype));
  PARDEV_ASSIGN_OR_RETURN(const ReducedAxes axes,
                          ParseAxes(attributes, x.shape));
  PARDEV_RETURN_IF_ERROR(CheckGradient(
      gradient,
      {x.dtype, gradient.shape == axes.kept ? axes.kept : axes.dropped}));
  return One(x.dtype, x.shape);
}

Result MeanGrad(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckFloat(inputs[1].dtype));
  return SumGrad(attributes, inputs);
}

Result ArgMax(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(inputs[0].dtype));
  Shape shape = inputs[0].shape;
  PARDEV_ASSIGN_OR_RETURN(const size_t axis, ParseAxis(attributes, shape));
  if (shape[axis] == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("axis ", axis, " of ", inputs[0].ToString(), " is empty"));
  }
  shape.erase(shape.begin() + axis);
  return One(DType::kInt64, shape);
}

Result Fill(const Attributes& attributes, Inputs /*inputs*/) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, ParseSpec(attributes));
  PARDEV_RETURN_IF_ERROR(CheckComputable(spec.dtype));
  PARDEV_RETURN_IF_ERROR(ParseFillValue(attributes, spec.dtype).status());
  return One(spec.dtype, spec.shape);
}

Result RandomUniform(const Attributes& attributes, Inputs /*inputs*/) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, ParseSpec(attributes));
  PARDEV_RETURN_IF_ERROR(CheckFloat(spec.dtype));
  PARDEV_RETURN_IF_ERROR(ParseRandom(attributes, spec.dtype).status());
  return One(spec.dtype, spec.shape);
}

Result Gather(const Attributes& /*attributes*/, Inputs inputs) {
  const TensorSpec& x = inputs[0];
  if (x.shape.empty()) {
    return absl::InvalidArgumentError("a scalar has no rows");
  }
  PARDEV_RETURN_IF_ERROR(CheckInteger(inputs[1], "the indices"));
  Shape shape = inputs[1].shape;
  shape.insert(shape.end(), x.shape.begin() + 1, x.shape.end());
  return One(x.dtype, shape);
}

Result GatherGrad(const Attributes& attributes, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpecs gathered,
                          Gather(attributes, inputs.subspan(1)));
  PARDEV_RETURN_IF_ERROR(CheckGradient(inputs[0], gathered[0]));
  return Unary(attributes, inputs.subspan(1));
}

Result CrossEntropy(const Attributes& /*attributes*/, Inputs inputs) {
  const TensorSpec& logits = inputs[0];
  const TensorSpec& labels = inputs[1];
  PARDEV_RETURN_IF_ERROR(CheckFloat(logits.dtype));
  PARDEV_RETURN_IF_ERROR(CheckInteger(labels, "the labels"));
  if (logits.shape.size() != 2 || labels.shape != Shape{logits.shape[0]}) {
    return Mismatch(inputs,
                    "are not logits [examples, classes] and labels [examples]");
  }
  return TensorSpecs{{logits.dtype, labels.shape}, logits};
}

}  // namespace shapes
}  // namespace pardev::internal
