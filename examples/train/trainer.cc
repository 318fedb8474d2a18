#include "trainer.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dataset.h"
#include "model.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_sync.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/optimizer.h"

namespace train {
namespace {

namespace ops = pardev::ops;
using pardev::DType;
using pardev::Replica;
using pardev::Tensor;
using pardev::Tensors;
using Rows = absl::Span<const int64_t>;

constexpr int64_t kEvaluationRowsPerReplica = 256;

// Gives one value per row of this replica's shard of a global batch.
using BatchFunction =
    absl::FunctionRef<absl::StatusOr<Tensor>(Replica&, const Batch&, int64_t)>;

// Calls `function` on every replica for each global batch, with the batch's
// size, and returns the mean of the values that it gives.
absl::StatusOr<double> MeanOverBatches(pardev::ParallelDevice& device,
                                       const Epoch& epoch,
                                       BatchFunction function) {
  const int64_t count = std::ssize(epoch.order);
  const auto sum = [&](Replica& replica) -> absl::StatusOr<Tensors> {
    PARDEV_ASSIGN_OR_RETURN(Tensor total,
                            ops::Fill(replica, {DType::kFloat64}, 0));
    for (int64_t done = 0; done < count;) {
      const int64_t size = std::min(epoch.batch_size, count - done);
      const pardev::Shard shard =
          pardev::ShardOf(size, replica.rank(), replica.size());
      const Rows rows = epoch.order.subspan(done + shard.begin, shard.size);
      PARDEV_ASSIGN_OR_RETURN(const Batch batch,
                              GatherBatch(replica, epoch.examples, rows));
      PARDEV_ASSIGN_OR_RETURN(Tensor values, function(replica, batch, size));
      PARDEV_ASSIGN_OR_RETURN(values,
                              ops::Cast(replica, values, DType::kFloat64));
      PARDEV_ASSIGN_OR_RETURN(values, ops::Sum(replica, values));
      PARDEV_ASSIGN_OR_RETURN(total, ops::Add(replica, total, values));
      done += size;
      if (replica.rank() == 0) epoch.on_step(done);
    }
    PARDEV_ASSIGN_OR_RETURN(total, replica.AllReduce(total));
    return Tensors{total};
  };
  PARDEV_ASSIGN_OR_RETURN(const Tensors totals, device.RunAndPack(sum));
  // On a GPU, the work has so far only been enqueued.
  PARDEV_RETURN_IF_ERROR(device.Synchronize());
  PARDEV_ASSIGN_OR_RETURN(const double total,
                          pardev::ToScalar<double>(totals[0]));
  return total / static_cast<double>(count);
}

// Returns each example's loss before the step.
absl::StatusOr<Tensor> Step(Replica& replica, const Model& model,
                            pardev::Optimizer& optimizer, const Batch& batch,
                            int64_t global_size) {
  pardev::GradientTape tape(replica);
  PARDEV_RETURN_IF_ERROR(tape.Watch(model.variables()));
  PARDEV_ASSIGN_OR_RETURN(const Tensor logits,
                          model.Logits(tape, batch.images));
  PARDEV_ASSIGN_OR_RETURN(
      const ops::CrossEntropy entropy,
      ops::SparseSoftmaxCrossEntropy(tape, logits, batch.labels));
  PARDEV_ASSIGN_OR_RETURN(const Tensor loss,
                          pardev::ShareOfMean(tape, entropy.loss, global_size));
  PARDEV_ASSIGN_OR_RETURN(Tensors gradients,
                          tape.Gradients(loss, model.variables()));
  PARDEV_ASSIGN_OR_RETURN(
      gradients,
      pardev::AllReduceGradients(replica, model.variables(), gradients));
  PARDEV_RETURN_IF_ERROR(optimizer.Apply(replica, gradients));
  return entropy.loss;
}

// Returns whether the model gets each example right.
absl::StatusOr<Tensor> Hits(Replica& replica, const Model& model,
                            const Batch& batch) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor logits,
                          model.Logits(replica, batch.images));
  PARDEV_ASSIGN_OR_RETURN(const Tensor guesses, ops::ArgMax(replica, logits));
  // A long evaluation must show progress, or it would run into the timeout.
  PARDEV_RETURN_IF_ERROR(replica.Barrier());
  return ops::Equal(replica, guesses, batch.labels);
}

}  // namespace

absl::StatusOr<double> TrainEpoch(pardev::ParallelDevice& device,
                                  const Model& model,
                                  pardev::Optimizer& optimizer,
                                  const Epoch& epoch) {
  return MeanOverBatches(
      device, epoch, [&](Replica& replica, const Batch& batch, int64_t size) {
        return Step(replica, model, optimizer, batch, size);
      });
}

absl::StatusOr<double> Evaluate(pardev::ParallelDevice& device,
                                const Model& model, const Examples& examples) {
  std::vector<int64_t> order(examples.count);
  std::iota(order.begin(), order.end(), 0);
  return MeanOverBatches(
      device,
      {.examples = examples,
       .order = order,
       .batch_size = kEvaluationRowsPerReplica * device.size(),
       .on_step = [](int64_t /*done*/) {}},
      [&](Replica& replica, const Batch& batch, int64_t /*size*/) {
        return Hits(replica, model, batch);
      });
}

}  // namespace train
