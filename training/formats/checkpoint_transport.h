// Brings the first process's view of a file to all processes of a device. These
// calls block, all processes make them, and their errors do not name the file.

#ifndef PARDEV_TRAINING_FORMATS_CHECKPOINT_TRANSPORT_H_
#define PARDEV_TRAINING_FORMATS_CHECKPOINT_TRANSPORT_H_

#include <filesystem>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "training/formats/checkpoint_format.h"

namespace pardev::internal {

// Gives all processes the first one's `seen`. The others look only on their own
// disks, and it is FAILED_PRECONDITION if one finds there what the first lacks.
absl::StatusOr<bool> ShareExistence(ParallelDevice& device,
                                    const std::filesystem::path& file,
                                    bool seen);

// Gives the others the first process's metadata and tensors, each on its first
// device.
absl::Status ShareCheckpoint(ParallelDevice& device, StoredCheckpoint& file);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_CHECKPOINT_TRANSPORT_H_
