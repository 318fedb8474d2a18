#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "hosts/eager/handlers.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/shape_functions.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::handlers {
namespace {

absl::StatusOr<Tensors> Reshaped(const OpCall& call, const Shape& shape) {
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[0]));
  const KernelInput x = DenseTensor::Of(call.inputs[0]).AsInput();
  Shape resolved = shape;
  if (const auto unknown = absl::c_find(resolved, -1);
      unknown != resolved.end()) {
    *unknown = 1;
    const int64_t known = ElementCount(resolved).value_or(0);
    *unknown = known > 0 ? static_cast<int64_t>(x.size()) / known : -1;
  }
  const absl::StatusOr<int64_t> count = ElementCount(resolved);
  if (!count.ok() || std::cmp_not_equal(*count, x.size())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot reshape ", x.spec().ToString(), " to ", ShapeString(shape)));
  }
  if (resolved == x.spec().shape) return Tensors{call.inputs[0]};
  return Tensors{
      DenseTensor::View(call.device, call.inputs[0], std::move(resolved))};
}

absl::StatusOr<Reduction> ParseMergeOp(absl::string_view name) {
  if (name == "Add") return Reduction::kSum;
  if (name == "Mul") return Reduction::kProd;
  if (name == "Min") return Reduction::kMin;
  if (name == "Max") return Reduction::kMax;
  return absl::InvalidArgumentError(absl::StrCat(
      "merge_op must be Add, Mul, Min or Max, but is \"", name, "\""));
}

}  // namespace

absl::StatusOr<Tensors> Identity(const OpCall& call) {
  return Tensors{call.inputs[0]};
}

absl::StatusOr<Tensors> Alias(const OpCall& call) {
  const Tensor& x = call.inputs[0];
  PARDEV_RETURN_IF_ERROR(CheckIsValue(x));
  return Tensors{
      DenseTensor::View(call.device, x, DenseTensor::Of(x).dense_spec().shape)};
}

absl::StatusOr<Tensors> Reshape(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const Shape shape,
                          call.attributes.Get<Shape>("shape"));
  return Reshaped(call, shape);
}

absl::StatusOr<Tensors> ReshapeLike(const OpCall& call) {
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[1]));
  return Reshaped(call, DenseTensor::Of(call.inputs[1]).dense_spec().shape);
}

absl::StatusOr<Tensors> Size(const OpCall& call) {
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[0]));
  const auto size =
      static_cast<int64_t>(DenseTensor::Of(call.inputs[0]).AsInput().size());
  PARDEV_ASSIGN_OR_RETURN(
      Tensor result,
      call.device.CopyFromHost(
          {DType::kInt64, {}},
          {reinterpret_cast<const std::byte*>(&size), sizeof(size)}));
  return Tensors{std::move(result)};
}

absl::StatusOr<Tensors> Assert(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const std::string message,
                          call.attributes.GetOr<std::string>("message", ""));
  if (call.inputs[0]->dtype() != DType::kBool) {
    return absl::InvalidArgumentError(
        absl::StrCat("the condition must be bool, but is ",
                     DTypeName(call.inputs[0]->dtype())));
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes condition,
                          HostBytes::CopyOf(*call.inputs[0]));
  if (!absl::c_linear_search(condition.bytes(), std::byte{0})) return Tensors();
  return absl::InvalidArgumentError(
      absl::StrCat("assertion failed", message.empty() ? "" : ": ", message));
}

absl::StatusOr<Tensors> CollectiveReduce(const OpCall& call) {
  const Tensor& x = call.inputs[0];
  PARDEV_RETURN_IF_ERROR(CheckIsValue(x));
  const int64_t size = call.replica != nullptr ? call.replica->size() : 1;
  PARDEV_ASSIGN_OR_RETURN(const int64_t group_size,
                          call.attributes.GetOr("group_size", size));
  if (group_size != size) {
    return absl::InvalidArgumentError(
        absl::StrCat("group_size is ", group_size,
                     ", but the op is running in a group of ", size));
  }
  PARDEV_ASSIGN_OR_RETURN(
      const std::string merge_op,
      call.attributes.GetOr<std::string>("merge_op", "Add"));
  PARDEV_ASSIGN_OR_RETURN(Reduction reduction, ParseMergeOp(merge_op));
  PARDEV_ASSIGN_OR_RETURN(const std::string final_op,
                          call.attributes.GetOr<std::string>("final_op", "Id"));
  if (final_op != "Id" && final_op != "Div") {
    return absl::InvalidArgumentError(
        absl::StrCat("final_op must be Id or Div, but is \"", final_op, "\""));
  }
  // A mean divides before it rounds, where a sum could have overflowed.
  if (final_op == "Div" && reduction == Reduction::kSum) {
    reduction = Reduction::kMean;
  }
  const bool divide = final_op == "Div" && reduction != Reduction::kMean;
  if (divide) PARDEV_RETURN_IF_ERROR(CheckArithmetic(x->dtype()));
  PARDEV_RETURN_IF_ERROR(CheckReduction(reduction, x->dtype()));
  if (call.replica == nullptr) return Tensors{x};

  PARDEV_ASSIGN_OR_RETURN(Tensor result, call.replica->AllReduce(x, reduction));
  if (divide) {
    PARDEV_ASSIGN_OR_RETURN(
        const Tensor divisor,
        ops::Fill(call.device, {x->dtype(), {}}, static_cast<double>(size)));
    PARDEV_ASSIGN_OR_RETURN(result, ops::Div(call.device, result, divisor));
  }
  // The result lives elsewhere when a custom device wraps this one.
  PARDEV_ASSIGN_OR_RETURN(result, call.device.CopyIn(result));
  return Tensors{std::move(result)};
}

}  // namespace pardev::internal::handlers
