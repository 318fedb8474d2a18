// Batch normalization's running statistics move with the optimizer's step, so
// that a step which is skipped or fails leaves no trace in them.

#ifndef PARDEV_TRAINING_RUNNING_STATISTICS_H_
#define PARDEV_TRAINING_RUNNING_STATISTICS_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// One global batch, which has yet to be blended into a layer's statistics.
struct Blend {
  // The op Statistics, and its inputs. `shift` may be null.
  Op statistics;
  Tensor moments;
  Tensor shift;
  // The layer's variables.
  Tensor running_mean;
  Tensor running_variance;
};

// The outputs of the op Statistics, from these running values.
absl::StatusOr<Tensors> StatisticsOf(Executor& executor, const Blend& blend,
                                     const Tensor& mean,
                                     const Tensor& variance);

// Returns each variable, followed by its value after all `blends`, in their
// order. With a `guard`, a float64 scalar that is not finite, those are the
// present values. Changes nothing, and is not a collective.
absl::StatusOr<Tensors> BlendAssignments(Executor& executor,
                                         absl::Span<const Blend> blends,
                                         const Tensor& guard = nullptr);

// Blends on every replica or on none. A collective, unless there are no blends.
absl::Status BlendNow(Executor& executor, absl::Span<const Blend> blends);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_RUNNING_STATISTICS_H_
