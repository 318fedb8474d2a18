// What --checkpoint, --resume, --overwrite and --weights do. Every process
// makes these calls, and all get the same outcome.

#ifndef PARDEV_TOOLS_TRAIN_STORAGE_H_
#define PARDEV_TOOLS_TRAIN_STORAGE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/checkpoint.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/settings.h"
#include "tools/train/trainer.h"

namespace train {

// With --checkpoint, a snapshot's memory is kept for the next, whose copy then
// takes no page faults.
inline pardev::ContextOptions ContextFor(const Flags& flags) {
  if (flags.checkpoint.empty()) return {};
  return {.cache_limit = SIZE_MAX};
}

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

  // Lets the next save replace the checkpoint that is there now.
  absl::Status Adopt() const;

  // As CheckpointFile has it.
  const std::string& version() const { return file_->version(); }

  const pardev::TrainingState& state() const { return state_; }

  // Saves in the background, after any earlier save. The first process then
  // calls `on_saved`, on another thread, or without --checkpoint at once.
  absl::Status StartSave(const Cursor& cursor,
                         std::function<absl::Status()> on_saved) const;

  // Blocks until the last save has finished, and returns its error.
  absl::Status Wait() const { return file_->Wait(device_); }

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
  std::unique_ptr<pardev::CheckpointFile> file_ =
      std::make_unique<pardev::CheckpointFile>(flags_.checkpoint);
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_STORAGE_H_
