// How a checkpoint lies in a safetensors file, as docs/compatibility.md says.

#ifndef PARDEV_TRAINING_FORMATS_CHECKPOINT_FORMAT_H_
#define PARDEV_TRAINING_FORMATS_CHECKPOINT_FORMAT_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/checkpoint.h"
#include "pardev/training/safetensors.h"
#include "training/formats/safetensors_header.h"

namespace pardev::internal {

// The optimizer's tensors are named "optimizer.SLOT.VARIABLE".
inline constexpr char kOptimizerPrefix[] = "optimizer.";

struct CheckpointMetadata {
  Progress progress;
  std::string optimizer;  // Its kind, or empty without one.
  int64_t optimizer_steps = 0;
  int64_t skipped_steps = 0;
};

// Adds the version and the checksum. Blocks until the tensors are ready.
absl::StatusOr<Safetensors> EncodeCheckpoint(
    std::map<std::string, Tensor> tensors, const CheckpointMetadata& metadata);

// A safetensors file in memory, which it does not own.
struct DecodedCheckpoint {
  absl::Span<const std::byte> BytesOf(const SafetensorsEntry& entry) const {
    return data.subspan(entry.begin, entry.end - entry.begin);
  }

  std::map<std::string, SafetensorsEntry> entries;
  absl::Span<const std::byte> data;
  std::optional<CheckpointMetadata> metadata;  // Plain weights have none.
};

// Checks the structure, and of a checkpoint also the version and the checksum.
absl::StatusOr<DecodedCheckpoint> DecodeCheckpoint(
    absl::Span<const std::byte> file);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_CHECKPOINT_FORMAT_H_
