#include "tools/train/storage.h"

#include <cmath>
#include <filesystem>
#include <functional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/checkpoint.h"
#include "pardev/training/processes.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/report.h"
#include "tools/train/settings.h"
#include "tools/train/trainer.h"

namespace train {
namespace {

constexpr char kLossSum[] = "loss_sum";

}  // namespace

absl::StatusOr<Storage> Storage::Create(const Flags& flags, const Dataset& data,
                                        const Trainer& trainer,
                                        pardev::ParallelDevice& device) {
  Storage storage(flags, trainer, device);
  storage.settings_ = SettingsOf(flags, data);
  storage.state_ = {trainer.model().variables(), &trainer.optimizer()};
  PARDEV_ASSIGN_OR_RETURN(storage.state_.variables[kCenterName],
                          pardev::ops::MakeVariable(device, data.center));
  PARDEV_ASSIGN_OR_RETURN(storage.state_.variables[kScaleName],
                          pardev::ops::MakeVariable(device, data.scale));
  return storage;
}

absl::StatusOr<Cursor> Storage::Start(bool is_own) const {
  const std::string& file = flags_.checkpoint;
  if (!file.empty()) {
    PARDEV_RETURN_IF_ERROR(pardev::ShareStatus(device_, CheckNotTheData()));
    PARDEV_RETURN_IF_ERROR(pardev::CheckCheckpointWritable(device_, file));
  }
  if (!file.empty() && (is_own || !flags_.overwrite)) {
    PARDEV_ASSIGN_OR_RETURN(const bool exists, file_->Exists(device_));
    if (exists && (is_own || flags_.resume)) return Resume();
    if (exists) {
      return absl::AlreadyExistsError(absl::StrCat(
          file,
          " exists; add --resume to continue from it, or --overwrite to "
          "start again"));
    }
    if (flags_.resume && device_.first_rank() == 0) {
      PrintMessage(
          absl::StrCat(file, " does not exist yet; starting at epoch 1"));
    }
  } else {
    PARDEV_RETURN_IF_ERROR(Adopt());
  }
  if (!flags_.weights.empty()) PARDEV_RETURN_IF_ERROR(LoadWeights());
  return Cursor();
}

absl::Status Storage::Adopt() const {
  if (flags_.checkpoint.empty()) return absl::OkStatus();
  return file_->Exists(device_).status();
}

absl::Status Storage::LoadWeights() const {
  PARDEV_RETURN_IF_ERROR(pardev::LoadWeights(device_, flags_.weights,
                                             trainer_.model().variables(),
                                             {kCenterName, kScaleName}));
  PARDEV_ASSIGN_OR_RETURN(const double loss, trainer_.SampleLoss());
  if (std::isfinite(loss)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      flags_.weights, ": with these weights the loss is not finite"));
}

absl::Status Storage::CheckNotTheData() const {
  std::error_code absent;
  if (flags_.checkpoint != flags_.data.path &&
      !std::filesystem::equivalent(flags_.checkpoint, flags_.data.path,
                                   absent)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--checkpoint and --data are both ", flags_.data.path));
}

absl::StatusOr<Cursor> Storage::Resume() const {
  Cursor cursor;
  std::vector<std::string> changes;
  const auto check = [&](const pardev::Progress& saved) -> absl::Status {
    cursor = {.step = saved.step, .position = saved.position};
    const auto sum = saved.notes.find(kLossSum);
    if (sum == saved.notes.end() ||
        !absl::SimpleAtod(sum->second, &cursor.loss_sum)) {
      return absl::InvalidArgumentError(
          "another program saved it; --weights loads its weights alone");
    }
    PARDEV_ASSIGN_OR_RETURN(changes, ChangesSince(saved.notes, settings_));
    return absl::OkStatus();
  };
  PARDEV_RETURN_IF_ERROR(file_->Restore(device_, state_, check).status());
  if (device_.first_rank() == 0 && cursor.position.epoch < flags_.epochs) {
    PrintMessage(absl::StrCat("resuming ", flags_.checkpoint, " in epoch ",
                              cursor.position.epoch + 1, ", after step ",
                              cursor.step));
    for (const std::string& change : changes) PrintMessage(change);
  }
  return cursor;
}

absl::Status Storage::StartSave(const Cursor& cursor,
                                std::function<absl::Status()> on_saved) const {
  if (flags_.checkpoint.empty()) {
    return pardev::ShareStatus(
        device_, device_.first_rank() == 0 ? on_saved() : absl::OkStatus());
  }
  pardev::Progress progress = {cursor.step, cursor.position, settings_};
  progress.notes[kLossSum] = ExactText(cursor.loss_sum);
  return file_->StartSave(device_, state_, progress, std::move(on_saved));
}

}  // namespace train
