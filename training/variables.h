// What optimizers and gradient sync do with a list of variables.

#ifndef PARDEV_TRAINING_VARIABLES_H_
#define PARDEV_TRAINING_VARIABLES_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// INVALID_ARGUMENT unless all of them are variables.
absl::Status CheckVariables(absl::Span<const Tensor> variables);

// INVALID_ARGUMENT unless there is one gradient, null or not, per variable.
absl::Status CheckGradientCount(absl::Span<const Tensor> variables,
                                absl::Span<const Tensor> gradients);

absl::StatusOr<Tensor> ReadVariable(Executor& executor, const Tensor& variable);

// Gives each variable its value, which may live on any device. After a failure
// none has changed, on any replica. Under a parallel device it is a collective.
absl::Status AssignVariables(Executor& executor,
                             absl::Span<const Tensor> variables,
                             absl::Span<const Tensor> values);

// Zeros of the dtype and shape of the variable's value.
absl::StatusOr<Tensor> ZerosLikeVariable(Executor& executor,
                                         const Tensor& variable);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_VARIABLES_H_
