// Brings the first process's view of a file to all processes of a device. These
// calls block, all processes make them, and their errors do not name the file.

#ifndef PARDEV_TRAINING_FORMATS_CHECKPOINT_TRANSPORT_H_
#define PARDEV_TRAINING_FORMATS_CHECKPOINT_TRANSPORT_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "parallel_device/host_bytes.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal {

// Implements CheckpointExists.
absl::StatusOr<bool> FirstProcessSees(ParallelDevice& device,
                                      const std::filesystem::path& file);

// The bytes of a safetensors file. Any other is refused without reading it all.
absl::StatusOr<HostBytes> FetchSafetensors(ParallelDevice& device,
                                           const std::filesystem::path& file);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_CHECKPOINT_TRANSPORT_H_
