// Saves training in one safetensors file, and restores it on any devices.
// docs/training.md describes the format.
//
// A file is a path or a URL, as docs/storage.md describes. Every call blocks,
// and every error names the file. If `device` spans processes, all of them make
// the call and all get its outcome. Only the first process reads or writes the
// file, so no file system need be shared; the others wait for it under the
// device's timeout.

#ifndef PARDEV_TRAINING_CHECKPOINT_H_
#define PARDEV_TRAINING_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/batches.h"
#include "pardev/training/optimizer.h"

namespace pardev {

// What a checkpoint is taken from, and restored into.
struct TrainingState {
  // Variables of the parallel device: the weights, and other state such as the
  // statistics of batch normalization. Names are UTF-8, and do not start with
  // "optimizer.".
  std::map<std::string, Tensor> variables;
  // Null, or one of pardev's whose variables are among those. Not owned.
  Optimizer* optimizer = nullptr;
};

// The numbers are from 0 to 2^48.
struct Progress {
  int64_t step = 0;
  DataPosition position;
  // Any UTF-8 text of the program's own, such as its settings.
  std::map<std::string, std::string> notes;

  bool operator==(const Progress&) const = default;
};

// Creates or replaces `file` with the first replica's values, and returns once
// it is durable. After a failure or a kill the file is whole, as the old
// checkpoint or the new. It replaces whatever is there; CheckpointFile does
// not.
absl::Status SaveCheckpoint(ParallelDevice& device,
                            const std::filesystem::path& file,
                            const TrainingState& state,
                            const Progress& progress);

// Gives every replica the file's values. Without an optimizer, skips that part
// of the file. `check`, if given, sees the progress of a sound file before it
// is compared with `state`, and refuses it by returning an error.
//
// After a failure no variable has changed, in any process. NOT_FOUND without a
// file; DATA_LOSS if it is truncated or corrupt; UNIMPLEMENTED if its format is
// newer; INVALID_ARGUMENT if it is no checkpoint or does not fit `state`.
//
// The new values are held beside the old ones until all are there.
absl::StatusOr<Progress> RestoreCheckpoint(
    ParallelDevice& device, const std::filesystem::path& file,
    const TrainingState& state,
    const std::function<absl::Status(const Progress&)>& check = nullptr);

// Restores only `variables`, from a checkpoint or from any safetensors file,
// and converts between float types. It fails as RestoreCheckpoint does, also
// for a tensor that is no variable's, unless that is in `ignored` or its name
// starts with "optimizer.".
absl::Status LoadWeights(ParallelDevice& device,
                         const std::filesystem::path& file,
                         const std::map<std::string, Tensor>& variables,
                         absl::Span<const std::string> ignored = {});

// Whether `file` exists. A refusal to say is an error. FAILED_PRECONDITION if
// another process sees it and the first does not, as when a job comes back with
// its hosts in another order.
absl::StatusOr<bool> CheckpointExists(ParallelDevice& device,
                                      const std::filesystem::path& file);

// Finds, before training, most reasons for which `file` could not be saved.
// Leaves it as it is.
absl::Status CheckCheckpointWritable(ParallelDevice& device,
                                     const std::filesystem::path& file);

// A checkpoint that is saved in the background, and only over the version that
// this object last saw: that of its last Exists, Restore or save, and at first
// no file. So a job cannot overwrite what another has saved meanwhile.
//
// For one thread at a time. Each call begins with Wait, and returns its error.
class CheckpointFile {
 public:
  explicit CheckpointFile(std::filesystem::path file);
  CheckpointFile(const CheckpointFile&) = delete;
  CheckpointFile& operator=(const CheckpointFile&) = delete;
  // Blocks until a save has finished, and drops its error.
  ~CheckpointFile();

  // As CheckpointExists and RestoreCheckpoint.
  absl::StatusOr<bool> Exists(ParallelDevice& device, const IoOptions& io = {});
  absl::StatusOr<Progress> Restore(
      ParallelDevice& device, const TrainingState& state,
      const std::function<absl::Status(const Progress&)>& check = nullptr,
      const IoOptions& io = {});

  // Takes a snapshot, and returns while another thread writes it. Training may
  // go on, at the price of one copy of the state in host memory. Once the file
  // is durable, that thread of the first process calls `on_saved`, if given.
  absl::Status StartSave(ParallelDevice& device, const TrainingState& state,
                         const Progress& progress,
                         std::function<absl::Status()> on_saved = nullptr,
                         const IoOptions& io = {});

  // Blocks until the save, if any, has finished. Returns its error or that of
  // `on_saved`, once: ABORTED if the file was not of the version last seen.
  absl::Status Wait(ParallelDevice& device);

  // The version last seen, or "" for no file. Only in the first process, and
  // not between StartSave and Wait.
  const std::string& version() const { return version_; }

 private:
  absl::Status JoinWriter();

  std::filesystem::path file_;
  std::string version_;
  std::unique_ptr<DeviceThread> writer_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_CHECKPOINT_H_
