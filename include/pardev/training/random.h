// Initial weights and dropout. They come from a counter-based generator, so
// they depend on their arguments alone: not on the devices, nor on earlier
// draws. All block as Executor::Execute does.

#ifndef PARDEV_TRAINING_RANDOM_H_
#define PARDEV_TRAINING_RANDOM_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// Float weights of shape [..., outputs], whose other dimensions are the inputs.
// `stream` tells apart the tensors made with one seed. Glorot's are uniform
// within sqrt(6 / (inputs + outputs)), and He's within sqrt(6 / inputs).
absl::StatusOr<Tensor> GlorotUniform(Executor& executor, const TensorSpec& spec,
                                     uint64_t seed, uint64_t stream);
absl::StatusOr<Tensor> HeUniform(Executor& executor, const TensorSpec& spec,
                                 uint64_t seed, uint64_t stream);

struct DropoutOptions {
  // The chance that an element is dropped: at least 0, and below 1.
  double rate = 0;
  uint64_t seed = 0;
  // Below 2^48.
  int64_t step = 0;
  // Tells apart the calls of one step. Below 2^15.
  int64_t layer = 0;
};

// Zeroes elements of the float tensor `x`, and divides the rest by 1 - rate.
// Its rows are the examples from `first_example` on, counted within the step's
// global batch, which has at most 2^32. Each replica has its own first example,
// so this is INVALID_ARGUMENT op by op on a parallel device: call it in Run.
absl::StatusOr<Tensor> Dropout(Executor& executor, const Tensor& x,
                               int64_t first_example,
                               const DropoutOptions& options);

}  // namespace pardev

#endif  // PARDEV_TRAINING_RANDOM_H_
