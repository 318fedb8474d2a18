#ifndef PARDEV_TRAINING_UPDATER_H_
#define PARDEV_TRAINING_UPDATER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"
#include "training/bucket_layout.h"
#include "training/gradient_buckets.h"
#include "training/running_statistics.h"

namespace pardev::internal {

// A FusedOptimizer's state, and its step from reduced gradients on. The state
// is all in variables and the device decides whether to skip a step, so this
// object never changes, and the host never waits for a GPU.
class Updater {
 public:
  // Where things are in `counters`, as the op Plan has them.
  enum Counter : uint8_t { kSteps, kSkippedSteps, kNorm, kFirstUpdateCount };

  // `replica` is null unless it is the executor.
  using Work =
      absl::FunctionRef<absl::StatusOr<Tensors>(Executor&, Replica* replica)>;

  static absl::StatusOr<std::unique_ptr<Updater>> Create(
      Executor& executor, absl::Span<const Tensor> variables,
      const OptimizerOptions& options);

  bool sharded() const { return shards > 1; }

  // FAILED_PRECONDITION if the state is sharded over another group.
  absl::Status CheckReplica(const Replica* replica) const;

  // Does `work` on each replica, and packs the results: in a launch if the
  // variables are parallel and `executor` is no Replica. A failure on one
  // replica fails the execution.
  absl::StatusOr<Tensors> OnReplicas(Executor& executor, Work work) const;

  // These two take a step.
  absl::Status ApplyGradients(Executor& executor,
                              absl::Span<const Tensor> gradients,
                              double rate_scale) const;
  absl::Status ApplyBuckets(Replica& replica, const ReducedGradients& reduced,
                            double rate_scale) const;

  OptimizerOptions options;
  Tensors variables;
  // Apply needs none, unless it is sharded.
  absl::StatusOr<BucketLayout> layout;
  int shards = 1;
  // The variables of each one's slots: shaped like it, or flat pieces.
  std::vector<Tensors> slots;
  Tensor counters;

 private:
  struct Gradients {
    // Whole or pieces, as the slots are. Null for an unused variable.
    absl::Span<const Tensor> each;
    // The sum of the squares of all of them, equal on all replicas.
    Tensor squares;
    double scale = 1;
    absl::Span<const Blend> blends;
  };

  absl::Status MakeState(Executor& executor, absl::Span<const Tensor> values);
  absl::Status ApplyPieces(Replica& replica, absl::Span<const Tensor> gradients,
                           double rate_scale) const;
  absl::Status Step(Executor& executor, const Gradients& gradients,
                    double rate_scale) const;
  absl::Status StepShards(Replica& replica, absl::Span<const Tensor> pieces,
                          const Tensors& planned, const Op& updated,
                          Tensors assignments) const;
  absl::Status StepPiece(Replica& replica, size_t variable,
                         const Tensor& gradient, const Tensor& plan,
                         const Op& updated, const Tensor& bucket,
                         Tensors& assignments) const;
};

// The names of the slots that `options` need, in the kernels' order.
absl::Span<const char* const> SlotNames(const OptimizerOptions& options);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_UPDATER_H_
