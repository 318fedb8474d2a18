#ifndef PARDEV_TRAINING_GRADIENT_ACCUMULATOR_H_
#define PARDEV_TRAINING_GRADIENT_ACCUMULATOR_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_tape.h"

namespace pardev {
namespace internal {
class GradientBuckets;
}  // namespace internal

// One replica's part in a step over several micro-batches, with one reduction.
// The step goes down the mean loss of all their examples, on all replicas, so
// micro-batches may differ in size, and replicas in how many they add.
//
// Calls block as ops do. Any failure fails the execution, and drops what was
// added. After a step or a failure, the accumulator is empty and can be reused.
class GradientAccumulator {
 public:
  // Both must outlive the accumulator.
  GradientAccumulator(Replica& replica, FusedOptimizer& optimizer);
  GradientAccumulator(const GradientAccumulator&) = delete;
  GradientAccumulator& operator=(const GradientAccumulator&) = delete;
  ~GradientAccumulator();

  // Adds the gradient of the sum of `losses`, and spends `tape`, which wraps
  // the replica and watches the optimizer's variables. The losses stand for
  // `examples` examples: by default, one each.
  absl::Status Add(GradientTape& tape, const Tensor& losses,
                   std::optional<int64_t> examples = std::nullopt);

  // Reduces the gradients and takes the step. A collective. `rate_scale`
  // multiplies the learning rate.
  absl::Status Apply(double rate_scale = 1);

  // Add and then Apply, but on GPUs the reduction overlaps the backward pass.
  absl::Status AddAndApply(GradientTape& tape, const Tensor& losses,
                           double rate_scale = 1,
                           std::optional<int64_t> examples = std::nullopt);

 private:
  absl::Status Differentiate(GradientTape& tape, const Tensor& losses,
                             std::optional<int64_t> examples, bool last);
  absl::Status Step(double rate_scale);
  absl::Status Begin();
  absl::Status Settle(const absl::Status& status);

  Replica& replica_;
  FusedOptimizer& optimizer_;
  std::unique_ptr<internal::GradientBuckets> buckets_;
  int64_t examples_ = 0;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_GRADIENT_ACCUMULATOR_H_
