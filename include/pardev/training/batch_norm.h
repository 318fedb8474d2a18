#ifndef PARDEV_TRAINING_BATCH_NORM_H_
#define PARDEV_TRAINING_BATCH_NORM_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "pardev/collectives/dtype.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

struct BatchNormOptions {
  // float32 or float64.
  DType dtype = DType::kFloat32;
  // The weight of each batch in the running statistics, from 0 to 1.
  double momentum = 0.1;
  // Added to the variance. Positive.
  double epsilon = 1e-5;
};

// Batch normalization over the global batch, for inputs [examples, ...,
// features]. One object serves every replica, and its copies share the
// variables. Calls block as Executor::Execute does.
class BatchNorm {
 public:
  static absl::StatusOr<BatchNorm> Create(Executor& executor, int64_t features,
                                          const BatchNormOptions& options = {});

  // Variables of shape [features]. Give these two to the optimizer.
  const Tensor& scale() const { return scale_; }
  const Tensor& offset() const { return offset_; }
  // These two have no gradient, but belong in a checkpoint.
  const Tensor& running_mean() const { return running_mean_; }
  const Tensor& running_variance() const { return running_variance_; }

  // Normalizes by the mean and the variance of all replicas' examples. It is a
  // collective, and so is its gradient: a replica with no examples calls it
  // too, in the same way.
  //
  // On a tape that wraps a Replica, the running statistics move with the step
  // that takes the tape, and so not if that is skipped or fails; or else when
  // the tape gives its Gradients. On any other executor they move at once. They
  // never take in what is not finite, such as the variance of one example.
  //
  // Every replica gives a step the same number of such tapes; each micro-batch
  // is normalized by itself. There is no second derivative.
  absl::StatusOr<Tensor> Train(Executor& executor, const Tensor& x) const;

  // Normalizes by the running statistics. Not a collective.
  absl::StatusOr<Tensor> Evaluate(Executor& executor, const Tensor& x) const;

 private:
  BatchNorm(int64_t features, const BatchNormOptions& options)
      : features_(features), options_(options) {}

  int64_t features_;
  BatchNormOptions options_;
  Tensor scale_;
  Tensor offset_;
  Tensor running_mean_;
  Tensor running_variance_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_BATCH_NORM_H_
