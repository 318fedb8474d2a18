#ifndef PARDEV_PARALLEL_DEVICE_EXECUTOR_H_
#define PARDEV_PARALLEL_DEVICE_EXECUTOR_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// Anything that runs ops: a device, a replica, a context, a gradient tape. Code
// written against it works on plain and parallel tensors alike.
class Executor {
 public:
  virtual ~Executor() = default;

  // Runs `op` and blocks until it is done: finished on a CPU, enqueued on an
  // accelerator. The caller keeps its inputs.
  virtual absl::StatusOr<Tensors> Execute(const Op& op,
                                          absl::Span<const Tensor> inputs) = 0;

  // Execute, for an op with exactly one output.
  absl::StatusOr<Tensor> ExecuteOne(const Op& op,
                                    absl::Span<const Tensor> inputs);
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_EXECUTOR_H_
