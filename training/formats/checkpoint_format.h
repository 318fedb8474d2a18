// How a checkpoint lies in a safetensors file, as docs/training.md says.

#ifndef PARDEV_TRAINING_FORMATS_CHECKPOINT_FORMAT_H_
#define PARDEV_TRAINING_FORMATS_CHECKPOINT_FORMAT_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/checkpoint.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/safetensors_reader.h"
#include "training/formats/snapshot.h"

namespace pardev::internal {

// The optimizer's tensors are named "optimizer.SLOT.VARIABLE".
inline constexpr char kOptimizerPrefix[] = "optimizer.";

struct CheckpointMetadata {
  Progress progress;
  std::string optimizer;  // Its kind, or empty without one.
  int64_t optimizer_steps = 0;
  int64_t skipped_steps = 0;
};

// All keys but the checksum.
absl::StatusOr<std::map<std::string, std::string>> EncodeMetadata(
    const CheckpointMetadata& metadata);
// Plain weights have none.
absl::StatusOr<std::optional<CheckpointMetadata>> DecodeMetadata(
    const std::map<std::string, std::string>& texts);

void AddChecksum(Snapshot& snapshot);

struct StoredCheckpoint {
  SafetensorsHeader header;
  std::map<std::string, Tensor> tensors;  // Of some of its entries.
};

// Reads those `wanted` tensors whose type is a DType. Of a checkpoint, checks
// the version and the checksum, for which it goes through the others too.
absl::StatusOr<StoredCheckpoint> ReadCheckpoint(
    SafetensorsReader& reader, Device& device,
    absl::FunctionRef<bool(const std::string&)> wanted);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_CHECKPOINT_FORMAT_H_
