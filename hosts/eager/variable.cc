#include "hosts/eager/variable.h"

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

Variable::Variable(EagerDevice& device, std::optional<DType> dtype,
                   std::optional<Shape> shape)
    : TensorHandle(device.shared_from_this(), DType::kResource),
      value_dtype_(dtype),
      value_shape_(std::move(shape)) {}

EagerDevice& Variable::eager_device() const {
  return static_cast<EagerDevice&>(*device());
}

absl::Status Variable::CheckAlive() const {
  if (!destroyed_) return absl::OkStatus();
  return absl::NotFoundError("the variable has been destroyed");
}

absl::Status Variable::CheckAssigned() const {
  PARDEV_RETURN_IF_ERROR(CheckAlive());
  if (value_ != nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the variable has no value; assign one first");
}

absl::Status Variable::CheckWritable() const {
  if (snapshot_of_ == nullptr) return CheckAlive();
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot write to a read-only copy of a variable that lives on ",
      snapshot_of_->name(),
      "; write to it there, or create the variable on the parallel device that "
      "runs the op"));
}

absl::Status Variable::CheckFits(const TensorSpec& spec) const {
  if ((!value_dtype_ || *value_dtype_ == spec.dtype) &&
      (!value_shape_ || *value_shape_ == spec.shape)) {
    return absl::OkStatus();
  }
  const TensorSpec own = {value_dtype_.value_or(spec.dtype),
                          value_shape_.value_or(spec.shape)};
  return absl::InvalidArgumentError(
      absl::StrCat("the variable holds ", own.ToString(), ", but was given ",
                   spec.ToString()));
}

absl::StatusOr<Tensor> Variable::SharableValue() const {
  if (writers_ > 0) return eager_device().Clone(value_);
  return value_;
}

absl::StatusOr<Tensor> Variable::Read() const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(CheckAssigned());
  return SharableValue();
}

absl::Status Variable::Assign(Tensor value) const {
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(CheckWritable());
  PARDEV_RETURN_IF_ERROR(CheckFits(DenseTensor::Of(value).dense_spec()));
  // The lender of borrowed memory may go on writing to it.
  if (writers_ > 0 || DenseTensor::Of(value).borrowed()) {
    PARDEV_ASSIGN_OR_RETURN(value, eager_device().Clone(value));
  }
  value_shape_ = DenseTensor::Of(value).dense_spec().shape;
  value_dtype_ = value->dtype();
  value_ = std::move(value);
  return absl::OkStatus();
}

absl::Status Variable::CheckAssignable(const TensorSpec& spec) const {
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(CheckWritable());
  return CheckFits(spec);
}

absl::Status Variable::Destroy() const {
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(CheckWritable());
  destroyed_ = true;
  if (writers_ == 0) value_.reset();
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Variable::SnapshotOn(EagerDevice& device) const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  auto snapshot =
      std::make_shared<Variable>(device, std::nullopt, std::nullopt);
  snapshot->snapshot_of_ =
      snapshot_of_ != nullptr ? snapshot_of_ : this->device();
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(CheckAlive());
  if (value_ != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(const Tensor value, SharableValue());
    PARDEV_ASSIGN_OR_RETURN(snapshot->value_, device.CopyIn(value));
  }
  return Tensor(std::move(snapshot));
}

absl::StatusOr<Variable::WriteAccess> Variable::AcquireFor(
    const TensorSpec& spec) const {
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(CheckWritable());
  PARDEV_RETURN_IF_ERROR(CheckAssigned());
  PARDEV_RETURN_IF_ERROR(CheckFits(spec));
  if (!DenseTensor::IsUnshared(value_)) {
    PARDEV_ASSIGN_OR_RETURN(value_, eager_device().Clone(value_));
  }
  PARDEV_RETURN_IF_ERROR(DenseTensor::Of(value_).OrderRead());
  ++writers_;
  return WriteAccess(this);
}

Variable::WriteAccess::~WriteAccess() {
  if (variable_ == nullptr) return;
  const std::scoped_lock lock(variable_->mutex_);
  if (--variable_->writers_ == 0 && variable_->destroyed_) {
    variable_->value_.reset();
  }
}

absl::StatusOr<KernelOutput> Variable::WriteAccess::Memory() const {
  const DenseTensor& value = DenseTensor::Of(variable_->value_);
  PARDEV_RETURN_IF_ERROR(value.OrderUpdate());
  return value.AsOutput();
}

absl::Status Variable::CopyToHost(absl::Span<std::byte> /*destination*/) const {
  return absl::InvalidArgumentError(
      "a variable's handle has no bytes; read the variable first");
}

std::string Variable::Summary() const {
  const absl::StatusOr<Tensor> value = Read();
  if (!value.ok()) return absl::StrCat("<", value.status().message(), ">");
  return (*value)->Summary();
}

}  // namespace pardev::internal
