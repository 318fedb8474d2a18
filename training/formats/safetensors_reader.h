#ifndef PARDEV_TRAINING_FORMATS_SAFETENSORS_READER_H_
#define PARDEV_TRAINING_FORMATS_SAFETENSORS_READER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "io/input_file.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "training/formats/safetensors_header.h"

namespace pardev::internal {

// Implements SafetensorsFile. Its errors name a shard, but not the file.
class SafetensorsReader {
 public:
  using Specs = std::map<std::string, TensorSpec>;
  using Named = std::map<std::string, Tensor>;
  using Visitor =
      std::function<void(const std::string&, absl::Span<const std::byte>)>;

  static absl::StatusOr<SafetensorsReader> Open(const std::string& url,
                                                const IoOptions& io);

  // Those of all shards.
  const SafetensorsHeader& header() const { return header_; }
  const std::string& version() const { return version_; }

  // `specs` are those of some entries. If `visit` is given, it sees the bytes
  // of every entry, in `specs` or not.
  absl::StatusOr<Named> Read(Device& device, const Specs& specs,
                             const Visitor& visit = nullptr);
  absl::StatusOr<Named> Map(Device& device, const Specs& specs);

  // For when what was read proved to be damaged.
  void DropCache() const;

 private:
  struct Shard {
    std::string name;  // Empty for the file that was asked for.
    InputFile file;
    SafetensorsHeader header;
  };

  absl::Status OpenAny(const std::string& url, const std::string& name);
  absl::Status OpenIndexed(InputFile index, const std::string& folder);
  absl::Status ReadShard(Shard& shard, Device& device, const Specs& specs,
                         const Visitor& visit, Named& tensors) const;

  IoOptions io_;
  std::vector<Shard> shards_;
  SafetensorsHeader header_;
  std::string version_;
};

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_SAFETENSORS_READER_H_
