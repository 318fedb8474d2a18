#ifndef PARDEV_TRAINING_GRADIENT_TAPE_H_
#define PARDEV_TRAINING_GRADIENT_TAPE_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"

namespace pardev {

namespace internal {
class GradientSink;
class Recording;
}  // namespace internal

// Runs ops on another executor, and records those that depend on a watched
// tensor, to differentiate them once. For one thread at a time.
//
// The tape sees only the inputs and outputs of ops that run through it, so a
// new tensor made elsewhere is a constant to it. So are integers, and values
// that pass through an assignment to a variable.
//
// Built-in ops with float results have gradients, except VarHandleOp,
// ParallelPack, ParallelUnpack, the `backprop` of SparseSoftmaxCrossEntropy,
// and CollectiveReduce with a merge_op other than Add. The gradient of
// CollectiveReduce is a collective, so every replica must ask for it.
class GradientTape final : public Executor {
 public:
  // `executor`, and `registry` if given, must outlive the tape. Without a
  // registry, only built-in ops have gradients.
  explicit GradientTape(Executor& executor,
                        const GradientRegistry* registry = nullptr);
  // Wraps another tape, for higher derivatives. It does not copy.
  // NOLINTNEXTLINE(google-explicit-constructor)
  explicit GradientTape(GradientTape& inner,
                        const GradientRegistry* registry = nullptr)
      : GradientTape(static_cast<Executor&>(inner), registry) {}
  GradientTape(const GradientTape&) = delete;
  GradientTape& operator=(const GradientTape&) = delete;
  ~GradientTape() override;

  // Follows float tensors and variables from now on. On a Replica, a parallel
  // tensor and that replica's component are the same thing. After a failure
  // none is watched.
  absl::Status Watch(absl::Span<const Tensor> tensors);

  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) override;

  // Returns the value of `tensor`, as a constant to this tape and any it wraps.
  absl::StatusOr<Tensor> StopGradient(const Tensor& tensor);

  // Returns the gradient of the sum of `target`'s elements by each source, or
  // null for a source that the target does not depend on. A source is watched,
  // or computed from what is. Runs only the ops that the sources need, and
  // blocks as they do. UNIMPLEMENTED if an op on the way has no gradient.
  //
  // Each replica gets the gradient, by its own component, of the sum of all the
  // replicas' targets; AllReduceGradients combines those.
  //
  // Whatever the result, the tape lets go of all it holds. From then on Execute
  // only forwards, and Watch and Gradients are FAILED_PRECONDITION.
  absl::StatusOr<Tensors> Gradients(const Tensor& target,
                                    absl::Span<const Tensor> sources);

 private:
  friend class BatchNorm;
  friend class GradientAccumulator;

  // Gradients, but a `sink` gets them in place of the caller.
  absl::StatusOr<Tensors> Differentiate(const Tensor& target,
                                        absl::Span<const Tensor> sources,
                                        internal::GradientSink* sink);

  Executor& executor_;
  const GradientRegistry* registry_;
  Executor* innermost_;  // The first wrapped executor that is not a tape.
  std::unique_ptr<internal::Recording> recording_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_GRADIENT_TAPE_H_
