#include "tools/train/trainer.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/batches.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_accumulator.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/metrics.h"
#include "pardev/training/schedule.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/model.h"
#include "tools/train/signals.h"

namespace train {
namespace {

namespace ops = pardev::ops;
using pardev::Batches;
using pardev::Replica;
using pardev::Tensor;

constexpr int64_t kEvaluationRowsPerReplica = 256;
constexpr int64_t kSampleRows = 256;

// Normalizing over a few examples makes their gradient huge. So with batch
// normalization, an epoch's short last step counts as at least this many.
constexpr int64_t kFewestNormalized = 32;

pardev::OptimizerOptions OptimizerOptionsOf(const Flags& flags) {
  pardev::OptimizerOptions options = {.learning_rate = flags.learning_rate,
                                      .weight_decay = flags.weight_decay,
                                      .max_gradient_norm = flags.clip,
                                      .sharded = flags.sharded};
  if (flags.optimizer == "sgd") {
    options.momentum = flags.momentum;
  } else {
    options.kind = flags.optimizer == "adam" ? pardev::OptimizerKind::kAdam
                                             : pardev::OptimizerKind::kAdamW;
    options.beta1 = flags.momentum;
  }
  return options;
}

// The mean of all that the replicas add in `measure`.
absl::StatusOr<double> MeanOver(
    pardev::ParallelDevice& device,
    absl::FunctionRef<absl::Status(Replica&, pardev::MeanMetric&)> measure) {
  double mean = 0;
  PARDEV_RETURN_IF_ERROR(device.Run([&](Replica& replica) -> absl::Status {
    pardev::MeanMetric metric;
    PARDEV_RETURN_IF_ERROR(measure(replica, metric));
    PARDEV_ASSIGN_OR_RETURN(const pardev::MetricTotals totals,
                            metric.Totals(replica));
    if (replica.local_rank() == 0) mean = totals.mean();
    return absl::OkStatus();
  }));
  return mean;
}

// The sum over all replicas' `examples`, from one's share of them.
double EstimateSum(const pardev::MeanMetric& metric, int64_t examples) {
  const pardev::MetricTotals own =
      metric.OwnTotals().value_or(pardev::MetricTotals());
  return own.count == 0 ? 0 : own.mean() * static_cast<double>(examples);
}

}  // namespace

absl::StatusOr<Trainer> Trainer::Create(const Flags& flags, const Dataset& data,
                                        pardev::ParallelDevice& device) {
  std::vector<int64_t> widths = flags.hidden;
  widths.insert(widths.begin(), data.features);
  widths.push_back(data.classes);
  Trainer trainer(flags, data, device);
  PARDEV_ASSIGN_OR_RETURN(
      trainer.model_,
      Model::Create(device, {.widths = widths,
                             .dropout = flags.dropout,
                             .batch_norm = flags.batch_norm,
                             .seed = static_cast<uint64_t>(flags.seed)}));
  PARDEV_ASSIGN_OR_RETURN(
      trainer.optimizer_,
      pardev::FusedOptimizer::Create(device, trainer.model_.trainable(),
                                     OptimizerOptionsOf(flags)));
  return trainer;
}

// The warmup counts steps. The decay follows the data, so that a run which
// resumes with another batch size still ends it with its last epoch.
absl::StatusOr<double> Trainer::RateScale(int64_t step,
                                          pardev::DataPosition position) const {
  using Decay = pardev::Schedule::Decay;
  const int64_t step_size = int64_t{flags_.batch} * flags_.accumulate;
  const int64_t epoch_steps = ((data_.train.count - 1) / step_size) + 1;
  pardev::Schedule schedule = {.warmup_steps = flags_.warmup};
  if (flags_.schedule != "constant") {
    schedule.decay =
        flags_.schedule == "linear" ? Decay::kLinear : Decay::kCosine;
    schedule.decay_steps =
        std::max<int64_t>((epoch_steps * flags_.epochs) - flags_.warmup, 1);
  }
  const int64_t by_data =
      (position.epoch * epoch_steps) + (position.offset / step_size);
  return schedule.At(
      step < flags_.warmup ? step : std::max<int64_t>(by_data, flags_.warmup));
}

// Takes up to --accumulate batches, and never some of two epochs.
absl::Status Trainer::Step(Replica& replica, int64_t step, Batches& batches,
                           pardev::GradientAccumulator& gradients,
                           pardev::MeanMetric& loss) const {
  const pardev::DataPosition start = batches.position();
  PARDEV_ASSIGN_OR_RETURN(const double rate_scale, RateScale(step, start));
  for (int taken = 1;; ++taken) {
    const pardev::BatchShard shard =
        batches.ShardFor(replica.rank(), replica.size());
    const Place place = {.step = step,
                         .first_example = batches.position().offset -
                                          start.offset + shard.first};
    batches.Advance();
    PARDEV_ASSIGN_OR_RETURN(
        const Batch batch,
        GatherBatch(replica, data_, data_.train, shard.rows));

    pardev::GradientTape tape(replica);
    PARDEV_RETURN_IF_ERROR(tape.Watch(model_.trainable()));
    PARDEV_ASSIGN_OR_RETURN(const Tensor logits,
                            model_.Logits(tape, batch.inputs, place));
    PARDEV_ASSIGN_OR_RETURN(
        const ops::CrossEntropy entropy,
        ops::SparseSoftmaxCrossEntropy(tape, logits, batch.labels));
    PARDEV_RETURN_IF_ERROR(loss.Add(replica, entropy.loss));
    if (taken == flags_.accumulate || batches.position().epoch > start.epoch) {
      int64_t examples = std::ssize(shard.rows);
      if (flags_.batch_norm && taken == 1 && replica.rank() == 0) {
        const int64_t least = std::min<int64_t>(
            {kFewestNormalized, flags_.batch, data_.train.count});
        examples += std::max<int64_t>(least - shard.global_size, 0);
      }
      return gradients.AddAndApply(tape, entropy.loss, rate_scale, examples);
    }
    PARDEV_RETURN_IF_ERROR(gradients.Add(tape, entropy.loss));
  }
}

absl::Status Trainer::FinishEpoch(const Cursor& start,
                                  absl::FunctionRef<void(int64_t)> on_step,
                                  EpochOutcome& outcome) const {
  outcome = {.end = start};
  PARDEV_ASSIGN_OR_RETURN(
      const Batches first,
      Batches::Create({.examples = data_.train.count,
                       .batch_size = flags_.batch,
                       .seed = static_cast<uint64_t>(flags_.seed)},
                      start.position));
  return device_.Run([&](Replica& replica) -> absl::Status {
    Batches batches = first;
    pardev::GradientAccumulator gradients(replica, *optimizer_);
    pardev::MeanMetric loss;
    SignalPoll poll;
    int signal = 0;
    int64_t step = start.step;
    int64_t done = start.position.offset;
    pardev::DataPosition position = start.position;
    const auto train = [&]() -> absl::StatusOr<pardev::MetricTotals> {
      while (done < data_.train.count) {
        if (!flags_.checkpoint.empty()) {
          PARDEV_ASSIGN_OR_RETURN(signal, poll.Next(replica));
          if (signal != 0) break;
        }
        PARDEV_RETURN_IF_ERROR(Step(replica, step, batches, gradients, loss));
        ++step;
        position = batches.position();
        done = position.offset == 0 ? data_.train.count : position.offset;
        if (replica.rank() == 0) on_step(done);
      }
      // This also waits for a GPU, whose work has so far only been enqueued.
      return loss.Totals(replica);
    };
    const absl::StatusOr<pardev::MetricTotals> totals = train();
    if (replica.local_rank() == 0) {
      const double sum =
          start.loss_sum +
          (totals.ok() ? totals->sum
                       : EstimateSum(loss, done - start.position.offset));
      outcome = {.end = {step, position, position.offset == 0 ? 0 : sum},
                 .mean_loss = done == 0 ? 0 : sum / static_cast<double>(done),
                 .signal = signal};
    }
    return totals.status();
  });
}

absl::StatusOr<double> Trainer::SampleLoss() const {
  PARDEV_ASSIGN_OR_RETURN(const Batches sample,
                          Batches::Create({.examples = data_.train.count,
                                           .batch_size = kSampleRows,
                                           .shuffle = false}));
  const auto measure = [&](Replica& replica,
                           pardev::MeanMetric& loss) -> absl::Status {
    const pardev::BatchShard shard =
        sample.ShardFor(replica.rank(), replica.size());
    PARDEV_ASSIGN_OR_RETURN(
        const Batch batch,
        GatherBatch(replica, data_, data_.train, shard.rows));
    PARDEV_ASSIGN_OR_RETURN(const Tensor logits,
                            model_.Logits(replica, batch.inputs));
    PARDEV_ASSIGN_OR_RETURN(
        const ops::CrossEntropy entropy,
        ops::SparseSoftmaxCrossEntropy(replica, logits, batch.labels));
    return loss.Add(replica, entropy.loss);
  };
  return MeanOver(device_, measure);
}

absl::StatusOr<double> Trainer::Evaluate() const {
  PARDEV_ASSIGN_OR_RETURN(
      const Batches first,
      Batches::Create(
          {.examples = data_.test.count,
           .batch_size = kEvaluationRowsPerReplica * device_.global_size(),
           .shuffle = false}));
  const auto measure = [&](Replica& replica,
                           pardev::MeanMetric& hits) -> absl::Status {
    for (Batches batches = first; batches.position().epoch == 0;
         batches.Advance()) {
      const pardev::BatchShard shard =
          batches.ShardFor(replica.rank(), replica.size());
      PARDEV_ASSIGN_OR_RETURN(
          const Batch batch,
          GatherBatch(replica, data_, data_.test, shard.rows));
      PARDEV_ASSIGN_OR_RETURN(Tensor x, model_.Logits(replica, batch.inputs));
      PARDEV_ASSIGN_OR_RETURN(x, ops::ArgMax(replica, x));
      PARDEV_ASSIGN_OR_RETURN(x, ops::Equal(replica, x, batch.labels));
      PARDEV_RETURN_IF_ERROR(hits.Add(replica, x));
      // A long evaluation must show progress, or it would run into the timeout.
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
    }
    return absl::OkStatus();
  };
  return MeanOver(device_, measure);
}

}  // namespace train
