// Reads and writes safetensors, the tensor format of Python's package of that
// name.

#ifndef PARDEV_TRAINING_SAFETENSORS_H_
#define PARDEV_TRAINING_SAFETENSORS_H_

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Reads every tensor of a regular file onto `device`. Blocks. The header is
// checked against the file's size before any tensor is allocated.
//
// Every error names the file. DATA_LOSS if it is truncated or its header is
// corrupt; INVALID_ARGUMENT if it is not safetensors; UNIMPLEMENTED for a
// tensor whose type is not in kDataTypes. The format cannot tell if data has
// changed.
//
// Corrupt means bad JSON, a repeated key, a gap, an overlap, a wrong size,
// excess bytes or a shape past the limits. A header of over 100 MB is taken for
// another kind of file.
absl::StatusOr<Safetensors> ReadSafetensors(const std::filesystem::path& file,
                                            Device& device);

// The same for only the named tensors. NOT_FOUND if one is absent.
absl::StatusOr<Safetensors> ReadSafetensors(
    const std::filesystem::path& file, Device& device,
    absl::Span<const std::string> names);

// Creates or replaces `file`, and blocks until it is on the disk. After a
// failure or a kill it is whole, as the old file or the new. Names and metadata
// are UTF-8. Every error names the file.
//
// UNIMPLEMENTED for complex and float8 tensors.
absl::Status WriteSafetensors(const std::filesystem::path& file,
                              const Safetensors& contents);

}  // namespace pardev

#endif  // PARDEV_TRAINING_SAFETENSORS_H_
