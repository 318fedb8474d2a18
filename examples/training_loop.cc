// Trains a linear model on two CPUs, data-parallel. Exits with 0 if it learns.

#include <cstdint>
#include <iostream>

#include "absl/status/status.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/training/batches.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/metrics.h"

namespace {

namespace ops = pardev::ops;
using pardev::Tensor;

absl::Status Train() {
  PARDEV_ASSIGN_OR_RETURN(auto context, pardev::Context::Create());
  PARDEV_ASSIGN_OR_RETURN(auto device, context->CreateParallelDevice(
                                           "custom:0", {"cpu:0", "cpu:1"}));

  // What is made on the device exists once per replica. Here y = x * truth.
  PARDEV_ASSIGN_OR_RETURN(
      Tensor all_x,
      ops::RandomUniform(*device, {.shape = {1000, 3}}, {.minval = -1}));
  PARDEV_ASSIGN_OR_RETURN(
      Tensor truth, pardev::MakeTensor<float>(*device, {2, -3, 5}, {3, 1}));
  PARDEV_ASSIGN_OR_RETURN(Tensor all_y, ops::MatMul(*device, all_x, truth));
  PARDEV_ASSIGN_OR_RETURN(Tensor zeros, ops::ZerosLike(*device, truth));
  PARDEV_ASSIGN_OR_RETURN(Tensor weight, ops::MakeVariable(*device, zeros));
  PARDEV_ASSIGN_OR_RETURN(
      auto optimizer, pardev::FusedOptimizer::Create(*device, {weight},
                                                     {.learning_rate = 0.1}));

  return device->Run([&](pardev::Replica& replica) -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(
        auto batches,
        pardev::Batches::Create({.examples = 1000, .batch_size = 50}));
    pardev::MetricTotals loss;
    for (int epoch = 0; epoch < 5; ++epoch) {
      pardev::MeanMetric metric;
      for (; batches.position().epoch == epoch; batches.Advance()) {
        const auto shard = batches.ShardFor(replica.rank(), replica.size());
        PARDEV_ASSIGN_OR_RETURN(Tensor rows, pardev::MakeTensor<int64_t>(
                                                 replica.device(), shard.rows));
        PARDEV_ASSIGN_OR_RETURN(Tensor x, ops::Gather(replica, all_x, rows));
        PARDEV_ASSIGN_OR_RETURN(Tensor y, ops::Gather(replica, all_y, rows));

        pardev::GradientTape tape(replica);
        PARDEV_RETURN_IF_ERROR(tape.Watch({weight}));
        PARDEV_ASSIGN_OR_RETURN(Tensor w, ops::ReadVariable(tape, weight));
        PARDEV_ASSIGN_OR_RETURN(Tensor guess, ops::MatMul(tape, x, w));
        w.reset();  // With no reader left, the update works in place.
        PARDEV_ASSIGN_OR_RETURN(Tensor error, ops::Sub(tape, guess, y));
        PARDEV_ASSIGN_OR_RETURN(Tensor losses, ops::Square(tape, error));
        // Differentiates, all-reduces the gradient and updates every replica.
        PARDEV_RETURN_IF_ERROR(optimizer->Minimize(replica, tape, losses));
        PARDEV_RETURN_IF_ERROR(metric.Add(replica, losses));
      }
      PARDEV_ASSIGN_OR_RETURN(loss, metric.Totals(replica));
      if (replica.rank() == 0) std::cout << "loss " << loss.mean() << '\n';
    }
    return loss.mean() < 1e-2 ? absl::OkStatus()
                              : absl::InternalError("it has not learnt");
  });
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
