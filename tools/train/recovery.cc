#include "tools/train/recovery.h"

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/roster_member.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/training/checkpoint.h"
#include "pardev/training/processes.h"
#include "tools/train/settings.h"

namespace train {
namespace {

using pardev::Progress;
using pardev::internal::distributed::Roster;
using pardev::internal::distributed::RosterMember;

// The roster's marks. The first is 0 until the job has started, and then 1 more
// than the last epoch printed. The next four are the line of the epoch last
// saved, in case all processes die before it is printed. The last is a hash of
// the checkpoint's version, or 0 during a save.
enum Mark : uint8_t { kPrinted, kEpoch, kLoss, kSpeed, kSkipped, kVersion };

std::optional<EpochReport> ReportOf(double epoch, double loss, double speed,
                                    double skipped) {
  if (epoch == 0) return std::nullopt;
  return EpochReport{.epoch = static_cast<int>(epoch),
                     .loss = loss,
                     .samples_per_second = speed,
                     .skipped_steps = static_cast<int64_t>(skipped)};
}

std::optional<EpochReport> SavedIn(const Roster& roster) {
  return ReportOf(roster.marks[kEpoch], roster.marks[kLoss],
                  roster.marks[kSpeed], roster.marks[kSkipped]);
}

Progress ProgressOf(const Cursor& cursor,
                    const std::optional<EpochReport>& ended) {
  const EpochReport report = ended.value_or(EpochReport());
  return {cursor.step,
          cursor.position,
          {{"loss_sum", ExactText(cursor.loss_sum)},
           {"ended", absl::StrCat(report.epoch)},
           {"loss", ExactText(report.loss)},
           {"speed", ExactText(report.samples_per_second)},
           {"skipped", absl::StrCat(report.skipped_steps)}}};
}

double NumberIn(const Progress& progress, const std::string& note) {
  double number = 0;
  return absl::SimpleAtod(progress.notes.at(note), &number) ? number : 0;
}

std::optional<EpochReport> EndedIn(const Progress& progress) {
  return ReportOf(NumberIn(progress, "ended"), NumberIn(progress, "loss"),
                  NumberIn(progress, "speed"), NumberIn(progress, "skipped"));
}

}  // namespace

absl::Status Recovery::Enter() {
  if (RosterMember::IsSpare() && !flags_.alone) {
    PARDEV_ASSIGN_OR_RETURN(const auto device,
                            pardev::ParallelDevice::Create({host_}));
    PARDEV_ASSIGN_OR_RETURN(
        data_,
        LoadDataset(flags_.data, /*fingerprints=*/true, *host_, *device));
  }
  PARDEV_ASSIGN_OR_RETURN(const RosterMember* const member,
                          RosterMember::OfThisProcess());
  if (member == nullptr) return absl::OkStatus();
  if (flags_.alone) {
    return absl::InvalidArgumentError(
        "--alone leaves the job, so pardev_run cannot replace this process; "
        "drop that flag or --max-replacements");
  }
  if (!flags_.weights.empty() && flags_.weights == flags_.checkpoint) {
    return absl::InvalidArgumentError(
        "a job that replaces processes may need --weights again, so "
        "--checkpoint must be another file");
  }
  roster_ = &member->roster();
  rank_ = member->rank();
  return absl::OkStatus();
}

bool Recovery::is_first_generation() const {
  return roster_ == nullptr || roster_->generation.load() == 0;
}

absl::StatusOr<Dataset> Recovery::DataOn(pardev::ParallelDevice& device) {
  const bool fingerprints =
      !flags_.checkpoint.empty() || device.global_size() > device.size();
  PARDEV_ASSIGN_OR_RETURN(
      data_, data_ ? MoveDataset(*data_, device)
                   : LoadDataset(flags_.data, fingerprints, *host_, device));
  return *data_;
}

absl::StatusOr<Cursor> Recovery::Start(const Storage& storage,
                                       pardev::ParallelDevice& device) {
  if (roster_ == nullptr) return storage.Start();
  const bool speaks = device.first_rank() == 0;
  // Before any process can change them, so that all read the same.
  const auto mark = static_cast<int64_t>(roster_->marks[kPrinted].load());
  const std::optional<EpochReport> saved = SavedIn(*roster_);
  bool fell_back = false;
  PARDEV_RETURN_IF_ERROR(pardev::ShareState(
      device, storage.state(), kept_,
      [&](const std::optional<Progress>& lost) -> absl::StatusOr<Progress> {
        fell_back = true;
        PARDEV_ASSIGN_OR_RETURN(const Cursor cursor,
                                FallBack(storage, speaks, mark, lost));
        return ProgressOf(cursor, lost ? EndedIn(*lost) : saved);
      }));
  if (!fell_back) {
    AwaitReplaced();
    PARDEV_RETURN_IF_ERROR(storage.Adopt());
  }
  PARDEV_RETURN_IF_ERROR(pardev::ShareStatus(device, CarryVersion(storage)));
  const Progress& progress = kept_.progress;
  ended_ = EndedIn(progress);
  const Cursor cursor = {progress.step, progress.position,
                         NumberIn(progress, "loss_sum")};
  if (speaks && !fell_back) {
    PrintMessage(absl::StrCat("going on after step ", cursor.step,
                              ", with a survivor's state",
                              cursor.position.offset != 0 || OwedAt(cursor)
                                  ? "; the next loss printed may be an estimate"
                                  : ""));
  }
  return cursor;
}

absl::StatusOr<Cursor> Recovery::FallBack(const Storage& storage, bool speaks,
                                          int64_t mark,
                                          const std::optional<Progress>& lost) {
  if (speaks && mark > 0) {
    const char* const cause =
        !lost            ? "no process has the state any more"
        : flags_.sharded ? "with --sharded, some state dies with each process"
                         : "aborted NCCL work may have spoilt the state";
    PrintMessage(absl::StrCat(cause, "; going back to ",
                              flags_.checkpoint.empty()
                                  ? "the start, since there is no --checkpoint"
                                  : "the last checkpoint, if there is one"));
  }
  AwaitReplaced();
  // Until an epoch has been printed, the file to overwrite may still be there.
  PARDEV_ASSIGN_OR_RETURN(
      const Cursor cursor,
      storage.Start(/*is_own=*/mark > (flags_.overwrite ? 1 : 0)));
  double unstarted = 0;
  roster_->marks[kPrinted].compare_exchange_strong(unstarted, 1);
  return cursor;
}

void Recovery::Keep(const Cursor& cursor, const EpochReport& report) {
  if (cursor.position.epoch == report.epoch) ended_ = report;
  kept_.progress = ProgressOf(cursor, ended_);
}

std::optional<EpochReport> Recovery::OwedAt(const Cursor& cursor) const {
  const bool is_owed =
      roster_ != nullptr && ended_ &&
      cursor.position == pardev::DataPosition{ended_->epoch, 0} &&
      roster_->marks[kPrinted].load() <= ended_->epoch;
  return is_owed ? ended_ : std::nullopt;
}

absl::Status Recovery::PrintOnce(const EpochReport& report) const {
  // The mark comes first, since a reader of the line may end this process
  // before its write has returned.
  return PrintEpoch(report, flags_.json, [&] {
    if (roster_ == nullptr) return true;
    if (roster_->marks[kPrinted].load() > report.epoch) return false;
    roster_->marks[kPrinted].store(report.epoch + 1);
    return true;
  });
}

void Recovery::PrepareSave() const {
  if (roster_ == nullptr) return;
  if (rank_ == 0) roster_->marks[kVersion] = 0;
  if (rank_ == 0 && ended_) {
    roster_->marks[kLoss] = ended_->loss;
    roster_->marks[kSpeed] = ended_->samples_per_second;
    roster_->marks[kSkipped] = static_cast<double>(ended_->skipped_steps);
    // Last. The epoch that it named has been printed, or is this one.
    roster_->marks[kEpoch] = ended_->epoch;
  }
  AwaitReplaced();
}

absl::Status Recovery::FinishSave(const Storage& storage) const {
  if (roster_ == nullptr) return absl::OkStatus();
  PARDEV_RETURN_IF_ERROR(storage.Wait());
  return CarryVersion(storage);
}

absl::Status Recovery::CarryVersion(const Storage& storage) const {
  if (rank_ != 0) return absl::OkStatus();
  const auto version =
      static_cast<double>(std::hash<std::string>()(storage.version()) | 1);
  const double seen = roster_->marks[kVersion].load();
  if (seen != 0 && seen != version) {
    return absl::AbortedError(
        absl::StrCat(flags_.checkpoint, " has been changed by another job"));
  }
  roster_->marks[kVersion] = version;
  return absl::OkStatus();
}

void Recovery::AwaitReplaced() const {
  if (flags_.checkpoint.empty()) return;
  pardev::internal::Poller poller;
  while (roster_->lingering.load() != 0 &&
         poller.Pause(absl::Seconds(flags_.timeout))) {
  }
}

}  // namespace train
