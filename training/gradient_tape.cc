#include "pardev/training/gradient_tape.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"
#include "training/op_names.h"
#include "training/recording.h"

namespace pardev {
namespace {

absl::Status Spent() {
  return absl::FailedPreconditionError(
      "this tape has given its gradients; use a new tape for each step");
}

absl::string_view TypeOf(const Tensor& tensor) {
  return tensor == nullptr ? "null" : DTypeName(tensor->dtype());
}

bool IsFloatTensor(const Tensor& tensor) {
  return tensor != nullptr && IsFloat(tensor->dtype());
}

// Returns another handle to the same value, which a tape can tell apart.
absl::StatusOr<Tensor> NewHandle(Executor& executor, const Tensor& tensor) {
  return executor.ExecuteOne({internal::op_names::kAlias}, {tensor});
}

}  // namespace

GradientTape::GradientTape(Executor& executor, const GradientRegistry* registry)
    : executor_(executor), registry_(registry), innermost_(&executor) {
  if (const auto* inner = dynamic_cast<const GradientTape*>(&executor)) {
    innermost_ = inner->innermost_;
  }
  recording_ = std::make_unique<internal::Recording>(
      dynamic_cast<const Replica*>(innermost_));
}

GradientTape::~GradientTape() = default;

absl::Status GradientTape::Watch(absl::Span<const Tensor> tensors) {
  if (recording_ == nullptr) return Spent();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor == nullptr ||
        (!IsFloat(tensor->dtype()) && tensor->dtype() != DType::kResource)) {
      return absl::InvalidArgumentError(
          absl::StrCat("a tape watches floats and variables, but tensor ", i,
                       " is ", TypeOf(tensor)));
    }
  }
  for (const Tensor& tensor : tensors) recording_->Track(tensor);
  return absl::OkStatus();
}

absl::StatusOr<Tensors> GradientTape::Execute(const Op& op,
                                              absl::Span<const Tensor> inputs) {
  PARDEV_ASSIGN_OR_RETURN(Tensors outputs, executor_.Execute(op, inputs));
  if (recording_ == nullptr) return outputs;

  const bool records = std::any_of(
      inputs.begin(), inputs.end(),
      [this](const Tensor& input) { return recording_->Tracks(input); });
  for (Tensor& output : outputs) {
    // An op may return a handle that is in use, such as its input or the value
    // of a variable, and gradients must not mix up the two uses.
    if (IsFloatTensor(output) && output.use_count() > 1 &&
        (records || recording_->Tracks(output))) {
      PARDEV_ASSIGN_OR_RETURN(output, NewHandle(executor_, output));
    }
  }
  if (records && !outputs.empty()) recording_->Record(op, inputs, outputs);
  return outputs;
}

absl::StatusOr<Tensor> GradientTape::StopGradient(const Tensor& tensor) {
  if (tensor == nullptr || tensor->dtype() == DType::kResource) {
    return absl::InvalidArgumentError(absl::StrCat(
        "StopGradient takes a value, but the tensor is ", TypeOf(tensor)));
  }
  return NewHandle(*innermost_, tensor);
}

absl::StatusOr<Tensors> GradientTape::Gradients(
    const Tensor& target, absl::Span<const Tensor> sources) {
  return Differentiate(target, sources, nullptr);
}

absl::StatusOr<Tensors> GradientTape::Differentiate(
    const Tensor& target, absl::Span<const Tensor> sources,
    internal::GradientSink* sink) {
  const std::unique_ptr<internal::Recording> recording = std::move(recording_);
  if (recording == nullptr) return Spent();
  if (!IsFloatTensor(target)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the target of a gradient must be a float, but is ", TypeOf(target)));
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!recording->Tracks(sources[i])) {
      return absl::InvalidArgumentError(absl::StrCat(
          "source ", i, " is not watched; call Watch before using it"));
    }
  }
  const GradientRegistry builtins;
  return std::move(*recording)
      .Differentiate(executor_, registry_ != nullptr ? *registry_ : builtins,
                     target, sources, sink);
}

}  // namespace pardev
