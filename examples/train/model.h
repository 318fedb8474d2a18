#ifndef PARDEV_EXAMPLES_TRAIN_MODEL_H_
#define PARDEV_EXAMPLES_TRAIN_MODEL_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace train {

// Dense layers with ReLU between them.
class Model {
 public:
  // `widths` runs from the input to the logits. The weights depend only on
  // those and on `seed`, so every replica starts with the same ones.
  static absl::StatusOr<Model> Create(pardev::Executor& executor,
                                      absl::Span<const int64_t> widths,
                                      uint64_t seed);

  absl::Span<const pardev::Tensor> variables() const { return variables_; }

  absl::StatusOr<pardev::Tensor> Logits(pardev::Executor& executor,
                                        const pardev::Tensor& images) const;

 private:
  pardev::Tensors variables_;  // Each layer's weights, then its biases.
};

}  // namespace train

#endif  // PARDEV_EXAMPLES_TRAIN_MODEL_H_
