// What --checkpoint, --resume, --overwrite and --weights do. Every process
// makes these calls, and all get the same outcome.

#ifndef PARDEV_TOOLS_TRAIN_STORAGE_H_
#define PARDEV_TOOLS_TRAIN_STORAGE_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/checkpoint.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/settings.h"
#include "tools/train/trainer.h"

namespace train {

class Storage {
 public:
  // `flags`, `trainer` and `device` must outlive it.
  static absl::StatusOr<Storage> Create(const Flags& flags, const Dataset& data,
                                        const Trainer& trainer,
                                        pardev::ParallelDevice& device);

  // Checks that the run can be saved, loads what the flags ask for, and returns
  // where to start. If the checkpoint `is_own`, that of this very job, it is
  // resumed whatever they say.
  absl::StatusOr<Cursor> Start(bool is_own = false) const;

  const pardev::TrainingState& state() const { return state_; }

  // Does nothing without --checkpoint.
  absl::Status Save(const Cursor& cursor) const;

 private:
  Storage(const Flags& flags, const Trainer& trainer,
          pardev::ParallelDevice& device)
      : flags_(flags), trainer_(trainer), device_(device) {}

  absl::Status CheckNotTheData() const;
  absl::Status LoadWeights() const;
  absl::StatusOr<Cursor> Resume() const;

  const Flags& flags_;
  const Trainer& trainer_;
  pardev::ParallelDevice& device_;
  pardev::TrainingState state_;
  Settings settings_;
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_STORAGE_H_
