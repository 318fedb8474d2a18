// The two loops over the data. Each is one launch, and blocks until it is done.

#ifndef PARDEV_EXAMPLES_TRAIN_TRAINER_H_
#define PARDEV_EXAMPLES_TRAIN_TRAINER_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dataset.h"
#include "model.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/optimizer.h"

namespace train {

struct Epoch {
  const Examples& examples;
  // Every row once. Each run of `batch_size`, and what is left, is one step.
  absl::Span<const int64_t> order;
  int64_t batch_size = 0;
  // Gets the number of examples done, on one replica's thread.
  absl::FunctionRef<void(int64_t)> on_step;
};

// Returns the mean loss.
absl::StatusOr<double> TrainEpoch(pardev::ParallelDevice& device,
                                  const Model& model,
                                  pardev::Optimizer& optimizer,
                                  const Epoch& epoch);

// Returns the fraction of `examples` that the model gets right.
absl::StatusOr<double> Evaluate(pardev::ParallelDevice& device,
                                const Model& model, const Examples& examples);

}  // namespace train

#endif  // PARDEV_EXAMPLES_TRAIN_TRAINER_H_
