// Tensors' bytes in host memory, from which any thread can write a file.

#ifndef PARDEV_TRAINING_FORMATS_SNAPSHOT_H_
#define PARDEV_TRAINING_FORMATS_SNAPSHOT_H_

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/io/file_system.h"
#include "pardev/training/safetensors.h"

namespace pardev::internal {

// Its calls block, and its errors do not name the file.
struct Snapshot {
  struct Value {
    TensorSpec spec;
    absl::Span<const std::byte> bytes;
    std::shared_ptr<const void> owner;
  };

  // Shares the memory of a tensor on the host, and copies any other. A variable
  // whose value is shared copies it before its next update.
  static absl::StatusOr<Snapshot> Take(const Safetensors& contents);

  // Writes it as safetensors, and returns the version.
  absl::StatusOr<std::string> Write(const std::string& url,
                                    const WriteOptions& options) const;

  std::map<std::string, Value> values;
  std::map<std::string, std::string> metadata;
};

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_SNAPSHOT_H_
