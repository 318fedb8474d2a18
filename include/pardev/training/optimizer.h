#ifndef PARDEV_TRAINING_OPTIMIZER_H_
#define PARDEV_TRAINING_OPTIMIZER_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// Updates a fixed list of variables from their gradients. Its state is in
// variables beside them, so one optimizer serves every replica at once.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  absl::Span<const Tensor> variables() const { return variables_; }

  // Takes one step, given a gradient per variable. A variable whose gradient is
  // null stays as it is, and so does its state. Blocks as Executor::Execute
  // does. Under a parallel device it is a collective, and the step is applied
  // on every replica or on none.
  absl::Status Apply(Executor& executor, absl::Span<const Tensor> gradients);

 protected:
  explicit Optimizer(Tensors variables) : variables_(std::move(variables)) {}

 private:
  // Implements Apply. At least one gradient is not null.
  virtual absl::Status Update(Executor& executor,
                              absl::Span<const Tensor> gradients) = 0;

  const Tensors variables_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_OPTIMIZER_H_
