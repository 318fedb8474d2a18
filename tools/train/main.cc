// Trains a classifier, data-parallel, in one process or in several.

#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/processes.h"
#include "tools/tell_peers.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/predict.h"
#include "tools/train/recovery.h"
#include "tools/train/report.h"
#include "tools/train/settings.h"
#include "tools/train/signals.h"
#include "tools/train/storage.h"
#include "tools/train/trainer.h"

namespace train {
namespace {

// As a shell reports a death by signal.
constexpr int kSignalExitBase = 128;

struct TrainingRun {
  // Whether this is the process that prints.
  bool speaks() const { return device.first_rank() == 0; }

  const Flags& flags;
  const Dataset& data;
  const Trainer& trainer;
  const Storage& storage;
  Recovery& recovery;
  pardev::ParallelDevice& device;
};

// Trains, and fills in what `report` says of that.
absl::StatusOr<EpochOutcome> TrainEpoch(const TrainingRun& run,
                                        const Cursor& start,
                                        EpochReport& report) {
  const int64_t count = run.data.train.count;
  ProgressBar bar(report.epoch, run.flags.epochs);
  const auto began = std::chrono::steady_clock::now();
  EpochOutcome outcome;
  absl::Status status = run.trainer.FinishEpoch(
      start, [&](int64_t done) { bar.Update(done, count); }, outcome);
  const absl::StatusOr<pardev::OptimizerReport> steps =
      run.trainer.optimizer().Report(run.device);
  if (status.ok()) {
    status = run.device.Synchronize();
    status.Update(steps.status());
    status = pardev::ShareStatus(run.device, status);
  }
  const std::chrono::duration<double> seconds =
      std::chrono::steady_clock::now() - began;
  report.loss = outcome.mean_loss;
  report.samples_per_second =
      static_cast<double>(count - start.position.offset) / seconds.count();
  if (steps.ok()) report.skipped_steps = steps->skipped_steps;
  run.recovery.Keep(outcome.end, report);
  PARDEV_RETURN_IF_ERROR(status);
  return outcome;
}

// Keeps the last good checkpoint if training has diverged. `on_saved` is as for
// Storage::StartSave.
absl::Status SaveIfFinite(const TrainingRun& run, const EpochOutcome& outcome,
                          int epoch, std::function<absl::Status()> on_saved) {
  // The epoch's loss was taken before its last step, which may be the bad one.
  PARDEV_ASSIGN_OR_RETURN(const double latest, run.trainer.SampleLoss());
  if (std::isfinite(outcome.mean_loss) && std::isfinite(latest)) {
    run.recovery.PrepareSave();
    return run.storage.StartSave(outcome.end, std::move(on_saved));
  }
  return absl::OutOfRangeError(absl::StrCat(
      "the loss ", std::isfinite(outcome.mean_loss) ? "after" : "of", " epoch ",
      epoch, " is not finite; lower --lr"));
}

// A signal that came after the last step still decides the exit status.
absl::StatusOr<int> FinalStatus(const TrainingRun& run) {
  PARDEV_RETURN_IF_ERROR(run.storage.Wait());
  StopCatchingSignals();
  int signal = 0;
  PARDEV_RETURN_IF_ERROR(run.device.Run([&](pardev::Replica& replica) {
    PARDEV_ASSIGN_OR_RETURN(const int agreed, SignalPoll().Next(replica));
    if (replica.local_rank() == 0) signal = agreed;
    return absl::OkStatus();
  }));
  return signal == 0 ? EXIT_SUCCESS : kSignalExitBase + signal;
}

// Whoever sees an epoch's line can count on its checkpoint, unless the run then
// ends for a loss that is not finite.
absl::Status SaveAndPrint(const TrainingRun& run, const EpochOutcome& outcome,
                          EpochReport report) {
  PARDEV_ASSIGN_OR_RETURN(report.accuracy, run.trainer.Evaluate());
  PARDEV_RETURN_IF_ERROR(run.storage.Wait());
  const auto print = [report, &flags = run.flags, &recovery = run.recovery] {
    if (!flags.checkpoint.empty()) ProgressBar::Erase();
    return recovery.PrintOnce(report);
  };
  absl::Status status = SaveIfFinite(run, outcome, report.epoch, print);
  if (absl::IsOutOfRange(status) && run.speaks()) status.Update(print());
  PARDEV_RETURN_IF_ERROR(pardev::ShareStatus(run.device, status));
  return run.recovery.FinishSave(run.storage);
}

// Returns the exit status.
absl::StatusOr<int> TrainEpochs(const TrainingRun& run, Cursor cursor) {
  if (const std::optional<EpochReport> owed = run.recovery.OwedAt(cursor)) {
    PARDEV_RETURN_IF_ERROR(SaveAndPrint(run, {cursor, owed->loss}, *owed));
  }
  while (cursor.position.epoch < run.flags.epochs) {
    EpochReport report = {.epoch = static_cast<int>(cursor.position.epoch) + 1};
    PARDEV_ASSIGN_OR_RETURN(const EpochOutcome outcome,
                            TrainEpoch(run, cursor, report));
    cursor = outcome.end;
    if (outcome.signal != 0) {
      PARDEV_RETURN_IF_ERROR(
          SaveIfFinite(run, outcome, report.epoch, absl::OkStatus));
      PARDEV_RETURN_IF_ERROR(run.storage.Wait());
      if (run.speaks()) {
        PrintMessage(absl::StrCat("stopped in epoch ", report.epoch,
                                  ", after step ", cursor.step, ", and saved ",
                                  run.flags.checkpoint,
                                  "; --resume continues from there"));
      }
      // Once one process has left, mpirun ends the others.
      PARDEV_RETURN_IF_ERROR(run.device.Barrier());
      return kSignalExitBase + outcome.signal;
    }
    PARDEV_RETURN_IF_ERROR(SaveAndPrint(run, outcome, report));
  }
  return FinalStatus(run);
}

absl::StatusOr<int> ReportFinished(const TrainingRun& run,
                                   const Cursor& cursor) {
  PARDEV_ASSIGN_OR_RETURN(const double accuracy, run.trainer.Evaluate());
  if (run.speaks()) {
    PrintMessage(absl::StrFormat(
        "%s has finished epoch %d already, and its test accuracy is %.4f; "
        "raise --epochs to train on",
        run.flags.checkpoint, cursor.position.epoch, accuracy));
  }
  return EXIT_SUCCESS;
}

absl::StatusOr<int> Train(const Flags& flags, Recovery& recovery,
                          pardev::ParallelDevice& device) {
  const bool warns = device.first_rank() == 0 && recovery.is_first_generation();
  for (const std::string& warning : device.warnings()) {
    if (warns) PrintMessage(absl::StrCat("warning: ", warning));
  }
  const absl::StatusOr<Dataset> data = recovery.DataOn(device);
  PARDEV_RETURN_IF_ERROR(pardev::ShareStatus(device, data.status()));
  PARDEV_RETURN_IF_ERROR(CheckProcessesAgree(flags, *data, device));
  if (warns && !data->warning.empty()) {
    PrintMessage(absl::StrCat("warning: ", data->warning));
  }
  PARDEV_ASSIGN_OR_RETURN(const Trainer trainer,
                          Trainer::Create(flags, *data, device));
  PARDEV_ASSIGN_OR_RETURN(const Storage storage,
                          Storage::Create(flags, *data, trainer, device));
  if (!flags.checkpoint.empty()) CatchSignals();
  PARDEV_ASSIGN_OR_RETURN(const Cursor start, recovery.Start(storage, device));
  // So that the first epoch's time does not include the uploads.
  PARDEV_RETURN_IF_ERROR(pardev::ShareStatus(device, device.Synchronize()));

  const TrainingRun run = {flags, *data, trainer, storage, recovery, device};
  return start.position.epoch < flags.epochs || recovery.has_ended_an_epoch()
             ? TrainEpochs(run, start)
             : ReportFinished(run, start);
}

// Trains with one generation of processes. The device is not registered, since
// the context would keep it for ever.
absl::StatusOr<int> JoinAndTrain(const Flags& flags, Recovery& recovery,
                                 pardev::Context& context,
                                 const pardev::ParallelDeviceOptions& options) {
  std::vector<std::shared_ptr<pardev::Device>> components;
  for (const std::string& name :
       flags.devices.empty()
           ? DefaultDevices(flags.batch, options.processes.size())
           : flags.devices) {
    const auto component = context.FindDevice(name);
    if (!component.ok()) {
      return pardev::internal::distributed::RefuseToJoin(
          options.processes, component.status(), options.timeout);
    }
    components.push_back(*component);
  }
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<pardev::ParallelDevice> device,
                          pardev::ParallelDevice::Create(components, options));
  return Train(flags, recovery, *device);
}

absl::StatusOr<int> Main(int argc, const char* const* argv) try {
  const absl::StatusOr<std::optional<Flags>> parsed = ParseFlags(argc, argv);
  if (!parsed.ok())
    return pardev::tools::TellPeers(parsed.status(), argc, argv);
  const std::optional<Flags>& flags = *parsed;
  if (!flags.has_value()) return EXIT_SUCCESS;
  if (!flags->predict.empty()) return Predict(*flags);
  pardev::ParallelDeviceOptions options = {
      .name = "PARALLEL:0",
      .deterministic = flags->deterministic,
      .backend = flags->backend,
      .timeout = absl::Seconds(flags->timeout)};
  PARDEV_ASSIGN_OR_RETURN(const std::unique_ptr<pardev::Context> context,
                          pardev::Context::Create(ContextFor(*flags)));
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<pardev::Device> host,
                          context->FindDevice("cpu:0"));
  Recovery recovery(*flags, host);
  PARDEV_RETURN_IF_ERROR(recovery.Enter());
  if (!flags->alone) {
    PARDEV_ASSIGN_OR_RETURN(options.processes, pardev::ProcessGroup::World());
  }
  while (true) {
    absl::StatusOr<int> result =
        JoinAndTrain(*flags, recovery, *context, options);
    if (result.ok()) return result;
    PARDEV_RETURN_IF_ERROR(pardev::Rejoin(result.status(), options.timeout));
  }
} catch (const std::exception& error) {
  return absl::UnknownError(error.what());
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  // Past `ulimit -f`, a write then fails with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  const absl::StatusOr<int> exit_status = train::Main(argc, argv);
  if (exit_status.ok()) return *exit_status;
  train::PrintMessage(exit_status.status().message());
  return EXIT_FAILURE;
}
