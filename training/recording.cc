#include "training/recording.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"
#include "training/builtin_gradients.h"
#include "training/gradient_sink.h"
#include "training/op_names.h"
#include "training/running_statistics.h"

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
    absl::Span<const Tensor> sources, GradientSink* sink) && {
  sink_ = sink;
  const NodeIds source_ids = FindAll(sources);
  MarkNeeded(source_ids);
  if (sink_ != nullptr) {
    BypassReads();
    PARDEV_RETURN_IF_ERROR(PlanSink(Find(target), source_ids));
  }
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
    for (const size_t source : ops_.back().completes) {
      PARDEV_RETURN_IF_ERROR(sink_->Complete(source));
    }
  }
  if (sink_ != nullptr) {
    sink_->Defer(blends_);
  } else {
    PARDEV_RETURN_IF_ERROR(BlendNow(executor, blends_));
  }
  Tensors gradients;
  for (const NodeId id : source_ids) gradients.push_back(nodes_[id].gradient);
  return gradients;
}

Tensor Recording::Key(const Tensor& tensor) const {
  const ParallelTensor* parallel =
      replica_ != nullptr ? ParallelTensor::From(tensor) : nullptr;
  if (parallel == nullptr ||
      parallel->parallel_device().global_size() != replica_->size() ||
      std::cmp_less_equal(parallel->replicas().size(),
                          replica_->local_rank())) {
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
  for (size_t i = 0; i < sources.size(); ++i) {
    nodes_[sources[i]] = {.is_source = true, .needed = true, .source = i};
  }
  for (const RecordedOp& recorded : ops_) {
    if (!AnyNeeded(recorded.input_ids)) continue;
    for (const NodeId id : recorded.output_ids) {
      nodes_[id].needed = id != kUntracked;
    }
  }
}

// Makes the ops that use a source's value use the source itself, so that its
// gradient is whole after the first of them, however early it was read.
void Recording::BypassReads() {
  std::vector<NodeId> read_from(nodes_.size(), kUntracked);
  for (RecordedOp& recorded : ops_) {
    for (NodeId& id : recorded.input_ids) {
      if (read_from[id] != kUntracked) id = read_from[id];
    }
    if (recorded.op.name == op_names::kReadVariableOp &&
        nodes_[recorded.input_ids[0]].is_source &&
        recorded.output_ids[0] != kUntracked) {
      read_from[recorded.output_ids[0]] = recorded.input_ids[0];
    }
  }
}

// Rehearses the walk back, to learn after which op each gradient is whole.
absl::Status Recording::PlanSink(NodeId target,
                                 absl::Span<const NodeId> sources) {
  uint64_t course = 0;
  const auto note = [&course](uint64_t event) {
    course = (course ^ (course >> 29) ^ event) * 0x9e3779b97f4a7c15;
  };
  std::vector<bool> reached(nodes_.size());
  reached[target] = nodes_[target].needed;
  std::vector<RecordedOp*> last_use(sources.size());
  for (auto recorded = ops_.rbegin(); recorded != ops_.rend(); ++recorded) {
    if (std::none_of(recorded->output_ids.begin(), recorded->output_ids.end(),
                     [&](NodeId id) -> bool { return reached[id]; })) {
      continue;
    }
    note(std::hash<std::string>()(recorded->op.name));
    for (const NodeId id : recorded->input_ids) {
      const Node& node = nodes_[id];
      reached[id] = node.needed;
      if (node.is_source) last_use[node.source] = &*recorded;
      note(node.is_source ? 2 + node.source : uint64_t{node.needed});
    }
  }
  PARDEV_RETURN_IF_ERROR(sink_->Begin(course));
  for (size_t source = 0; source < sources.size(); ++source) {
    if (last_use[source] != nullptr) {
      last_use[source]->completes.push_back(source);
    } else {
      PARDEV_RETURN_IF_ERROR(sink_->Complete(source));
    }
  }
  return absl::OkStatus();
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
    // A user's function may call a built-in one and go on with its result.
    std::optional<DirectExecutor> direct;
    if (sink_ != nullptr && nodes_[id].is_source &&
        FindBuiltinGradient(recorded.op.name)) {
      direct.emplace(executor, *sink_, nodes_[id].source);
    }
    PARDEV_ASSIGN_OR_RETURN(
        Tensor gradient,
        CallGradient(function, {.executor = direct ? *direct : executor,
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
  if (gradient == nullptr) return absl::OkStatus();
  if (sink_ != nullptr && nodes_[id].is_source) {
    return sink_->Add(nodes_[id].source, {op_names::kIdentity}, {gradient});
  }
  Tensor& total = nodes_[id].gradient;
  if (total == nullptr) {
    total = std::move(gradient);
  } else {
    PARDEV_ASSIGN_OR_RETURN(
        total, executor.ExecuteOne({op_names::kAdd}, {total, gradient}));
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
