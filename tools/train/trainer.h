#ifndef PARDEV_TOOLS_TRAIN_TRAINER_H_
#define PARDEV_TOOLS_TRAIN_TRAINER_H_

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/training/batches.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_accumulator.h"
#include "pardev/training/metrics.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/model.h"

namespace train {

// How far a run has come.
struct Cursor {
  int64_t step = 0;
  pardev::DataPosition position;
  double loss_sum = 0;  // Over the examples of the unfinished epoch.
};

struct EpochOutcome {
  Cursor end;
  double mean_loss = 0;  // Over all of the epoch so far.
  int signal = 0;        // That cut the epoch short, if one did.
};

// The loops over the data. Each is one launch, and blocks until it is done.
class Trainer {
 public:
  // The arguments must outlive the trainer.
  static absl::StatusOr<Trainer> Create(const Flags& flags, const Dataset& data,
                                        pardev::ParallelDevice& device);

  const Model& model() const { return model_; }
  pardev::FusedOptimizer& optimizer() const { return *optimizer_; }

  // Trains on the rest of the epoch. `on_step` gets the number of its examples
  // that are done, on the thread of the first process's first replica. After
  // a failure too, `outcome` says how far this process's variables have come;
  // its loss is then estimated from one replica's examples.
  absl::Status FinishEpoch(const Cursor& start,
                           absl::FunctionRef<void(int64_t)> on_step,
                           EpochOutcome& outcome) const;

  // Returns the present model's mean loss on the first few training examples.
  absl::StatusOr<double> SampleLoss() const;

  // Returns the fraction of the test set that the model gets right.
  absl::StatusOr<double> Evaluate() const;

 private:
  Trainer(const Flags& flags, const Dataset& data,
          pardev::ParallelDevice& device)
      : flags_(flags), data_(data), device_(device) {}

  absl::StatusOr<double> RateScale(int64_t step,
                                   pardev::DataPosition position) const;
  absl::Status Step(pardev::Replica& replica, int64_t step,
                    pardev::Batches& batches,
                    pardev::GradientAccumulator& gradients,
                    pardev::MeanMetric& loss) const;

  const Flags& flags_;
  const Dataset& data_;
  pardev::ParallelDevice& device_;
  Model model_;
  std::unique_ptr<pardev::FusedOptimizer> optimizer_;
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_TRAINER_H_
