#include "pardev/training/recording.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"
#include "pardev/training/op_names.h"

namespace pardev::internal {
namespace {

absl::StatusOr<Tensor> CallGradient(const GradientFunction& function,
                                    const GradientCall& call) {
  PARDEV_ASSIGN_OR_RETURN(Tensor gradient,
                          CatchExceptions([&] { return function(call); }));
  const DType expected = call.inputs[call.input]->dtype();
  if (gradient != nullptr && IsFloat(expected) &&
      gradient->dtype() != expected) {
    return absl::InvalidArgumentError(
        absl::StrCat("it is ", DTypeName(gradient->dtype()), ", but input ",
                     call.input, " is ", DTypeName(expected)));
  }
  return gradient;
}

}  // namespace

void Recording::Track(const Tensor& tensor) {
  if (ids_.try_emplace(Key(tensor), nodes_.size()).second)
    nodes_.emplace_back();
}

void Recording::Record(const Op& op, absl::Span<const Tensor> inputs,
                       Tensors outputs) {
  RecordedOp recorded = {.op = op,
                         .inputs = Tensors(inputs.begin(), inputs.end()),
                         .outputs = std::move(outputs),
                         .input_ids = FindAll(inputs)};
  for (const Tensor& output : recorded.outputs) {
    // A variable that an op merely hands on keeps the node it has.
    const bool is_new =
        (IsFloat(output->dtype()) || output->dtype() == DType::kResource) &&
        !Tracks(output);
    if (is_new) Track(output);
    recorded.output_ids.push_back(is_new ? Find(output) : kUntracked);
  }
  ops_.push_back(std::move(recorded));
}

absl::StatusOr<Tensors> Recording::Differentiate(
    Executor& executor, const GradientRegistry& registry, const Tensor& target,
    absl::Span<const Tensor> sources) && {
  const NodeIds source_ids = FindAll(sources);
  MarkNeeded(source_ids);
  if (Node& last = nodes_[Find(target)]; last.needed) {
    PARDEV_ASSIGN_OR_RETURN(
        last.gradient, executor.ExecuteOne({op_names::kOnesLike}, {target}));
  }
  ids_.clear();
  for (; !ops_.empty(); ops_.pop_back()) {
    const absl::Status status = Propagate(executor, registry, ops_.back());
    if (!status.ok()) {
      return WithContext(status,
                         absl::StrCat("the gradient of ", ops_.back().op.name));
    }
  }
  Tensors gradients;
  for (const NodeId id : source_ids) gradients.push_back(nodes_[id].gradient);
  return gradients;
}

Tensor Recording::Key(const Tensor& tensor) const {
  const ParallelTensor* parallel =
      replica_ != nullptr ? ParallelTensor::From(tensor) : nullptr;
  if (parallel == nullptr ||
      std::cmp_not_equal(parallel->replicas().size(), replica_->size())) {
    return tensor;
  }
  return parallel->replicas()[replica_->local_rank()];
}

Recording::NodeId Recording::Find(const Tensor& tensor) const {
  if (tensor == nullptr) return kUntracked;
  const auto entry = ids_.find(Key(tensor));
  return entry == ids_.end() ? kUntracked : entry->second;
}

Recording::NodeIds Recording::FindAll(absl::Span<const Tensor> tensors) const {
  NodeIds ids;
  for (const Tensor& tensor : tensors) ids.push_back(Find(tensor));
  return ids;
}

bool Recording::AnyNeeded(absl::Span<const NodeId> ids) const {
  return std::any_of(ids.begin(), ids.end(),
                     [this](NodeId id) { return nodes_[id].needed; });
}

void Recording::MarkNeeded(absl::Span<const NodeId> sources) {
  for (const NodeId id : sources)
    nodes_[id] = {.is_source = true, .needed = true};
  for (const RecordedOp& recorded : ops_) {
    if (!AnyNeeded(recorded.input_ids)) continue;
    for (const NodeId id : recorded.output_ids) {
      nodes_[id].needed = id != kUntracked;
    }
  }
}

absl::Status Recording::Propagate(Executor& executor,
                                  const GradientRegistry& registry,
                                  const RecordedOp& recorded) {
  Tensors output_gradients;
  bool reaches_target = false;
  for (const NodeId id : recorded.output_ids) {
    Node& node = nodes_[id];
    reaches_target |= node.gradient != nullptr;
    output_gradients.push_back(node.gradient);
    if (!node.is_source) node.gradient = nullptr;
  }
  if (!reaches_target || !AnyNeeded(recorded.input_ids))
    return absl::OkStatus();

  const GradientFunction function = registry.Find(recorded.op.name);
  if (!function) {
    return absl::UnimplementedError(
        "there is none; register one in a GradientRegistry, or pass the op's "
        "inputs through StopGradient");
  }
  for (size_t input = 0; input < recorded.inputs.size(); ++input) {
    const NodeId id = recorded.input_ids[input];
    if (!nodes_[id].needed) continue;
    PARDEV_ASSIGN_OR_RETURN(
        Tensor gradient,
        CallGradient(function, {.executor = executor,
                                .op = recorded.op,
                                .inputs = recorded.inputs,
                                .outputs = recorded.outputs,
                                .output_gradients = output_gradients,
                                .input = input}));
    PARDEV_RETURN_IF_ERROR(Accumulate(executor, id, std::move(gradient)));
  }
  return absl::OkStatus();
}

absl::Status Recording::Accumulate(Executor& executor, NodeId id,
                                   Tensor gradient) {
  Tensor& total = nodes_[id].gradient;
  if (total == nullptr) {
    total = std::move(gradient);
  } else if (gradient != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(
        total, executor.ExecuteOne({op_names::kAdd}, {total, gradient}));
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
