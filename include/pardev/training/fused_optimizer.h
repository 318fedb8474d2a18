// SGD with momentum, Adam and AdamW, with the arithmetic of PyTorch's.

#ifndef PARDEV_TRAINING_FUSED_OPTIMIZER_H_
#define PARDEV_TRAINING_FUSED_OPTIMIZER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/optimizer.h"

namespace pardev {
namespace internal {
class Updater;
}  // namespace internal

enum class OptimizerKind : uint8_t { kSgd, kAdam, kAdamW };

// The numbers are finite and not negative.
struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::kSgd;
  double learning_rate = 0.001;
  // For SGD.
  double momentum = 0;
  // For Adam and AdamW. The betas are below 1, and epsilon is positive.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  // SGD and Adam add this times the variable to its gradient. AdamW shrinks the
  // variable by this times the learning rate.
  double weight_decay = 0;
  // Scales the reduced gradients down to this norm, taken over all of them
  // together. With 0 they are never clipped.
  double max_gradient_norm = 0;
  // Each of N replicas keeps 1/N of the state, and updates 1/N of the weights.
  bool sharded = false;
  // Gradients are reduced in buckets of at most this size, or of one variable.
  size_t bucket_bytes = size_t{32} << 20;
};

struct OptimizerReport {
  // The skipped steps count among the steps.
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  // Of the last step, before clipping. Infinite if that step was skipped.
  double gradient_norm = 0;
};

// All that an optimizer has learnt. It does not depend on the devices.
struct OptimizerState {
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  // For each variable, its slots by name. SGD has "velocity", unless its
  // momentum is 0. Adam and AdamW have "first_moment", "second_moment" and
  // "updates", an int64 scalar; the others have the variable's dtype and shape.
  std::vector<std::map<std::string, Tensor>> slots;
};

// A step applies on every replica or, after any failure, on none. One whose
// gradient is not finite on some replica is skipped on all, which is no error:
// Report tells. A variable that has no gradient on any replica stays as it is,
// and so does its state. On a GPU a step only enqueues work.
//
// Where a call takes an Executor, that is the one that made the optimizer, or
// each Replica of it. Steps, ExportState and ImportState are collectives.
//
// Unlike PyTorch's, clipping adds no 1e-6 to the norm, and subnormal values in
// the state become 0.
class FusedOptimizer final : public Optimizer {
 public:
  // `variables` are distinct, and hold float32 or float64. Blocks while
  // `executor` makes the state.
  static absl::StatusOr<std::unique_ptr<FusedOptimizer>> Create(
      Executor& executor, absl::Span<const Tensor> variables,
      const OptimizerOptions& options = {});

  ~FusedOptimizer() override;

  const OptimizerOptions& options() const;

  // Takes one step down the mean of all replicas' `losses`, one per example;
  // a replica may have none. `tape` wraps `replica`, watches the variables and
  // is spent by the call. `rate_scale` multiplies the learning rate, as
  // schedule.h describes. For several micro-batches, see GradientAccumulator.
  // INVALID_ARGUMENT if no replica's losses depend on any of the variables.
  absl::Status Minimize(Replica& replica, GradientTape& tape,
                        const Tensor& losses, double rate_scale = 1);

  // Takes one step, given gradients that have been reduced already.
  using Optimizer::Apply;
  absl::Status Apply(Executor& executor, absl::Span<const Tensor> gradients,
                     double rate_scale);

  // Of the steps that have returned, for whose work on a GPU it waits. Not a
  // collective.
  absl::StatusOr<OptimizerReport> Report(Executor& executor) const;

  // Returns the whole state, in every process. The tensors are not parallel
  // ones: they live on the calling replica's device, or else the first's.
  absl::StatusOr<OptimizerState> ExportState(Executor& executor) const;

  // INVALID_ARGUMENT, naming the variable and the slot, unless ImportState
  // would accept `state`. Changes nothing, and is not a collective.
  absl::Status CheckState(const OptimizerState& state) const;

  // Replaces the state with `state`, whose tensors may live on any device, and
  // gives each of `variables` its entry in `values`. After a failure nothing
  // has changed, on any replica.
  absl::Status ImportState(Executor& executor, const OptimizerState& state,
                           absl::Span<const Tensor> variables = {},
                           absl::Span<const Tensor> values = {});

  // The variables of the state that are equal on all replicas, for drift.h.
  Tensors ReplicatedState() const;

 private:
  friend class GradientAccumulator;

  FusedOptimizer(Tensors variables, std::unique_ptr<internal::Updater> updater);

  absl::Status Update(Executor& executor,
                      absl::Span<const Tensor> gradients) override;

  const std::unique_ptr<const internal::Updater> updater_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_FUSED_OPTIMIZER_H_
