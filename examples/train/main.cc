// Trains a classifier on Fashion-MNIST, data-parallel.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "dataset.h"
#include "flags.h"
#include "model.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/optimizer.h"
#include "pardev/training/sgd.h"
#include "report.h"
#include "trainer.h"

namespace train {
namespace {

absl::Status Train(const Flags& flags, pardev::Device& host,
                   pardev::ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(const Dataset data,
                          LoadDataset(flags.data, host, device));
  PARDEV_ASSIGN_OR_RETURN(
      const Model model,
      Model::Create(device, {data.train.features, flags.hidden, kClasses},
                    flags.seed));
  PARDEV_ASSIGN_OR_RETURN(
      const std::unique_ptr<pardev::Optimizer> optimizer,
      pardev::CreateSgd(
          device, model.variables(),
          {.learning_rate = flags.learning_rate, .momentum = flags.momentum}));

  // So that the first epoch's time does not include the uploads.
  PARDEV_RETURN_IF_ERROR(device.Synchronize());

  std::mt19937_64 random(flags.seed);
  std::vector<int64_t> order(data.train.count);
  std::iota(order.begin(), order.end(), 0);
  for (int finished = 0; finished < flags.epochs; ++finished) {
    EpochReport report = {.epoch = finished + 1};
    {
      ProgressBar bar(report.epoch, flags.epochs);
      const auto show = [&](int64_t done) {
        bar.Update(done, data.train.count);
      };
      const auto start = std::chrono::steady_clock::now();
      std::shuffle(order.begin(), order.end(), random);
      PARDEV_ASSIGN_OR_RETURN(report.loss,
                              TrainEpoch(device, model, *optimizer,
                                         {.examples = data.train,
                                          .order = order,
                                          .batch_size = flags.batch,
                                          .on_step = show}));
      const std::chrono::duration<double> seconds =
          std::chrono::steady_clock::now() - start;
      report.samples_per_second =
          static_cast<double>(data.train.count) / seconds.count();
    }
    PARDEV_ASSIGN_OR_RETURN(report.accuracy,
                            Evaluate(device, model, data.test));
    PARDEV_RETURN_IF_ERROR(PrintEpoch(report, flags.json));
    if (!std::isfinite(report.loss)) {
      return absl::OutOfRangeError(absl::StrCat(
          "the loss of epoch ", report.epoch, " is not finite; lower --lr"));
    }
  }
  return absl::OkStatus();
}

absl::Status Main(int argc, const char* const* argv) try {
  PARDEV_ASSIGN_OR_RETURN(const std::optional<Flags> flags,
                          ParseFlags(argc, argv));
  if (!flags.has_value()) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const std::unique_ptr<pardev::Context> context,
                          pardev::Context::Create());
  PARDEV_ASSIGN_OR_RETURN(
      const std::shared_ptr<pardev::ParallelDevice> device,
      context->CreateParallelDevice("parallel:0", flags->devices));
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<pardev::Device> host,
                          context->FindDevice("cpu:0"));
  return Train(*flags, *host, *device);
} catch (const std::exception& error) {
  return absl::UnknownError(error.what());
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  const absl::Status status = train::Main(argc, argv);
  if (status.ok()) return EXIT_SUCCESS;
  train::PrintError(status);
  return EXIT_FAILURE;
}
