#ifndef PARDEV_TRAINING_GRADIENT_SINK_H_
#define PARDEV_TRAINING_GRADIENT_SINK_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "training/running_statistics.h"

namespace pardev::internal {

// Takes the sources' gradients from a tape while it walks back.
class GradientSink {
 public:
  virtual ~GradientSink() = default;

  // Comes first. `course` is a hash of the walk: where it is equal, the same
  // ops are passed and the same sources completed, in the same order.
  virtual absl::Status Begin(uint64_t course) = 0;

  // Runs the built-in `op`, and adds its output to the source's gradient.
  virtual absl::Status Add(size_t source, const Op& op,
                           absl::Span<const Tensor> inputs) = 0;

  // The walk adds no more to this source. Called once for each.
  virtual absl::Status Complete(size_t source) = 0;

  // Comes last, with the blends that are to wait for the step.
  virtual void Defer(absl::Span<const Blend> blends) = 0;
};

// What a built-in gradient function runs on when its result is for a sink. It
// hands its last op to Deliver and returns null, which spares a copy.
class DirectExecutor final : public Executor {
 public:
  DirectExecutor(Executor& executor, GradientSink& sink, size_t source)
      : executor_(executor), sink_(sink), source_(source) {}

  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) override {
    return executor_.Execute(op, inputs);
  }

  absl::Status Deliver(const Op& op, absl::Span<const Tensor> inputs) {
    return sink_.Add(source_, op, inputs);
  }

 private:
  Executor& executor_;
  GradientSink& sink_;
  size_t source_;
};

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_GRADIENT_SINK_H_
