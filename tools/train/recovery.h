// What pardev_train keeps, and does, when pardev_run replaces a process. Each
// generation of processes makes the device, the model and the optimizer anew.

#ifndef PARDEV_TOOLS_TRAIN_RECOVERY_H_
#define PARDEV_TOOLS_TRAIN_RECOVERY_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/distributed/roster.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/share_state.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/report.h"
#include "tools/train/storage.h"
#include "tools/train/trainer.h"

namespace train {

// Outlives the generations. Under any other launcher there is only one.
class Recovery {
 public:
  // `flags` must outlive it. `host` is a CPU.
  Recovery(const Flags& flags, std::shared_ptr<pardev::Device> host)
      : flags_(flags), host_(std::move(host)) {}

  // The first call. A spare reads the data, and blocks until it has a rank.
  absl::Status Enter();

  // Whether no process has been replaced so far.
  bool is_first_generation() const;

  // The data on `device`, read only once. Involves no other process.
  absl::StatusOr<Dataset> DataOn(pardev::ParallelDevice& device);

  // Storage::Start, or else takes the state of the process that has come
  // furthest. Every process calls it.
  absl::StatusOr<Cursor> Start(const Storage& storage,
                               pardev::ParallelDevice& device);

  // After training on an epoch, whether that failed or not: where the variables
  // stand, and what is known for the epoch's line.
  void Keep(const Cursor& cursor, const EpochReport& report);

  // Whether this job has trained any epoch to its end.
  bool has_ended_an_epoch() const { return ended_.has_value(); }

  // After Start: the epoch that ends at `cursor`, if it has yet to be saved and
  // printed. The same in every process.
  std::optional<EpochReport> OwedAt(const Cursor& cursor) const;

  // PrintEpoch, unless some process has printed that epoch.
  absl::Status PrintOnce(const EpochReport& report) const;

  // Before each save. Blocks until no replaced process can still be at the
  // checkpoint, or for the timeout.
  void PrepareSave() const;

  // After each save. Should the writer die, the survivors must still have the
  // state, so where processes are replaced, this blocks until it has ended.
  absl::Status FinishSave(const Storage& storage) const;

 private:
  void AwaitReplaced() const;
  // Keeps the checkpoint's version for later generations. ABORTED if another
  // job has changed it since an earlier one did so.
  absl::Status CarryVersion(const Storage& storage) const;
  absl::StatusOr<Cursor> FallBack(const Storage& storage, bool speaks,
                                  int64_t mark,
                                  const std::optional<pardev::Progress>& lost);

  const Flags& flags_;
  const std::shared_ptr<pardev::Device> host_;
  int rank_ = 0;
  // Null unless processes can be replaced.
  pardev::internal::distributed::Roster* roster_ = nullptr;
  std::optional<Dataset> data_;
  pardev::KeptState kept_;
  std::optional<EpochReport> ended_;  // The last such epoch.
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_RECOVERY_H_
