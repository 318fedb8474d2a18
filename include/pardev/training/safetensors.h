// Reads and writes safetensors, the tensor format of Python's package of that
// name. A file is a path or a URL, as docs/storage.md describes. Every call
// blocks, and every error names the file.

#ifndef PARDEV_TRAINING_SAFETENSORS_H_
#define PARDEV_TRAINING_SAFETENSORS_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace internal {
class SafetensorsReader;
}  // namespace internal

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// One version of a file, whose header has been checked. For one thread at a
// time.
class SafetensorsFile {
 public:
  // `file` may also be the index of several, such as
  // "model.safetensors.index.json", or a folder with one index or one file.
  // `io` holds for the later calls too.
  //
  // DATA_LOSS if it is truncated or its header is corrupt; INVALID_ARGUMENT if
  // it is not safetensors. Corrupt means bad JSON, a repeated key, a gap, an
  // overlap, a wrong size, excess bytes or a shape past the limits. A header of
  // over 100 MB is taken for another kind of file.
  static absl::StatusOr<SafetensorsFile> Open(const std::filesystem::path& file,
                                              const IoOptions& io = {});

  std::vector<std::string> names() const;
  // Fails as Read does for that name.
  absl::StatusOr<TensorSpec> spec(const std::string& name) const;
  const std::map<std::string, std::string>& metadata() const;
  // For WriteOptions::if_version.
  const std::string& version() const;

  // Reads the named tensors onto `device`. NOT_FOUND if one is absent;
  // UNIMPLEMENTED if its type is no DType; ABORTED if this version is gone. The
  // format cannot tell if data has changed, but a first read of all tensors is
  // compared with any CRC32C that the store keeps.
  absl::StatusOr<Safetensors> Read(Device& device,
                                   absl::Span<const std::string> names);

  // The same, but a CPU's tensors are read-only views of a mapping, which the
  // processes of a host share. The file may be replaced while they live; to
  // change it in place changes them, and to shorten it raises SIGBUS. What
  // cannot be mapped, such as a URL or an unaligned tensor, is read.
  absl::StatusOr<Safetensors> Map(Device& device,
                                  absl::Span<const std::string> names);

 private:
  SafetensorsFile() = default;

  std::filesystem::path file_;
  std::shared_ptr<internal::SafetensorsReader> reader_;
};

// Opens `file`, and reads every tensor onto `device`.
absl::StatusOr<Safetensors> ReadSafetensors(const std::filesystem::path& file,
                                            Device& device);

// The same for only the named tensors.
absl::StatusOr<Safetensors> ReadSafetensors(
    const std::filesystem::path& file, Device& device,
    absl::Span<const std::string> names);

// Creates or replaces `file`, and returns once it is durable. After a failure
// or a kill it is whole, as the old file or the new. Names and metadata are
// UTF-8. Tensors that are not in host memory are first copied there.
//
// UNIMPLEMENTED for complex128, and for the float8 types that the format lacks.
absl::Status WriteSafetensors(const std::filesystem::path& file,
                              const Safetensors& contents);

// The same as FileSystem::Write does it, which returns the new version.
absl::StatusOr<std::string> WriteSafetensors(const std::filesystem::path& file,
                                             const Safetensors& contents,
                                             const WriteOptions& options);

}  // namespace pardev

#endif  // PARDEV_TRAINING_SAFETENSORS_H_
