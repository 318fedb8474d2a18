#ifndef PARDEV_TRAINING_RECORDING_H_
#define PARDEV_TRAINING_RECORDING_H_

#include <cstddef>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"
#include "training/gradient_sink.h"
#include "training/running_statistics.h"

namespace pardev::internal {

// The graph behind a gradient tape. A tensor is known by its handle.
class Recording {
 public:
  // `replica` is null unless the ops run on one.
  explicit Recording(const Replica* replica) : replica_(replica) {}

  void Track(const Tensor& tensor);
  bool Tracks(const Tensor& tensor) const { return Find(tensor) != kUntracked; }

  // Keeps the op, and tracks its float and variable outputs.
  void Record(const Op& op, absl::Span<const Tensor> inputs, Tensors outputs);

  // Keeps `blend` for the sink, or without one for the end of Differentiate.
  void Defer(Blend blend) { blends_.push_back(std::move(blend)); }

  // Walks back from `target`, releasing each op as it passes. Every source must
  // be tracked. A `sink` gets the gradients in place of the caller; the sources
  // are then distinct variables.
  absl::StatusOr<Tensors> Differentiate(Executor& executor,
                                        const GradientRegistry& registry,
                                        const Tensor& target,
                                        absl::Span<const Tensor> sources,
                                        GradientSink* sink) &&;

 private:
  // An index into nodes_. Node 0 stands for every untracked tensor.
  using NodeId = size_t;
  using NodeIds = absl::InlinedVector<NodeId, 2>;
  static constexpr NodeId kUntracked = 0;

  struct Node {
    bool is_source = false;
    bool needed = false;  // It is a source, or computed from one.
    size_t source = 0;    // Its place among the sources.
    Tensor gradient;
  };

  struct RecordedOp {
    Op op;
    Tensors inputs;
    Tensors outputs;
    NodeIds input_ids;
    NodeIds output_ids;
    // The sources whose gradient is whole once this op has been passed.
    absl::InlinedVector<size_t, 2> completes;
  };

  Tensor Key(const Tensor& tensor) const;
  NodeId Find(const Tensor& tensor) const;
  NodeIds FindAll(absl::Span<const Tensor> tensors) const;
  bool AnyNeeded(absl::Span<const NodeId> ids) const;
  void MarkNeeded(absl::Span<const NodeId> sources);
  void BypassReads();
  absl::Status PlanSink(NodeId target, absl::Span<const NodeId> sources);
  absl::Status Propagate(Executor& executor, const GradientRegistry& registry,
                         const RecordedOp& recorded);
  absl::Status Accumulate(Executor& executor, NodeId id, Tensor gradient);

  const Replica* replica_;
  GradientSink* sink_ = nullptr;
  std::unordered_map<Tensor, NodeId> ids_;
  std::vector<Node> nodes_ = std::vector<Node>(1);
  std::vector<RecordedOp> ops_;
  std::vector<Blend> blends_;
};

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_RECORDING_H_
