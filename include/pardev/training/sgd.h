#ifndef PARDEV_TRAINING_SGD_H_
#define PARDEV_TRAINING_SGD_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/optimizer.h"

namespace pardev {

// Both are finite and not negative.
struct SgdOptions {
  double learning_rate = 0.01;
  double momentum = 0;
};

// Makes an optimizer whose step is velocity = momentum * velocity + gradient,
// and then variable -= learning_rate * velocity. `variables` are distinct, and
// hold floats. Blocks while `executor` makes the velocities, which start at 0.
// It is a FusedOptimizer, and so skips a step whose gradient is not finite.
absl::StatusOr<std::unique_ptr<Optimizer>> CreateSgd(
    Executor& executor, absl::Span<const Tensor> variables,
    const SgdOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_TRAINING_SGD_H_
