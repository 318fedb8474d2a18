#include "training/formats/checkpoint_format.h"

#include <zlib.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "io/buffers.h"
#include "io/checksum.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/safetensors_reader.h"
#include "training/formats/snapshot.h"

namespace pardev::internal {
namespace {

using Texts = std::map<std::string, std::string>;

constexpr int64_t kVersion = 1;
constexpr int64_t kMaxCount = int64_t{1} << 48;
constexpr char kKeyPrefix[] = "pardev.";
constexpr char kVersionKey[] = "pardev.format";
constexpr char kChecksumKey[] = "pardev.crc32";
constexpr char kOptimizerKey[] = "pardev.optimizer";
constexpr char kNotePrefix[] = "pardev.note.";

// Each number in the metadata, with its key.
template <typename Metadata>
auto CountsOf(Metadata& metadata) {
  return std::array{
      std::pair("pardev.step", &metadata.progress.step),
      std::pair("pardev.epoch", &metadata.progress.position.epoch),
      std::pair("pardev.offset", &metadata.progress.position.offset),
      std::pair("pardev.optimizer.steps", &metadata.optimizer_steps),
      std::pair("pardev.optimizer.skipped_steps", &metadata.skipped_steps)};
}

// Covers what the file means rather than how it is laid out, so another
// program may rewrite it.
class Checksum {
 public:
  explicit Checksum(const Texts& metadata) {
    for (const auto& [key, value] : metadata) {
      if (!key.starts_with(kKeyPrefix) || key == kChecksumKey) continue;
      AddText(key);
      AddText(value);
    }
  }

  // In the order of their names. `crc` is that of its `size` bytes alone.
  void AddTensor(const std::string& name, const std::string& type,
                 const Shape& shape, uint32_t crc, uint64_t size) {
    AddText(name);
    AddText(type);
    AddText(absl::StrJoin(shape, ","));
    crc_ = crc32_combine(crc_, crc, static_cast<z_off_t>(size));
  }

  std::string ToString() const {
    return absl::StrCat(absl::Hex(crc_, absl::kZeroPad8));
  }

 private:
  void AddText(const std::string& text) {
    crc_ = ExtendCrc32(crc_, AsBytes({text.c_str(), text.size() + 1}));
  }

  uint32_t crc_ = 0;
};

absl::StatusOr<std::string> TextAt(const Texts& texts, const char* key) {
  const auto found = texts.find(key);
  if (found != texts.end()) return found->second;
  return absl::DataLossError(
      absl::StrCat("corrupt: its metadata has no ", key));
}

absl::StatusOr<int64_t> CountAt(const Texts& texts, const char* key) {
  PARDEV_ASSIGN_OR_RETURN(const std::string text, TextAt(texts, key));
  int64_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count >= 0 && count <= kMaxCount) {
    return count;
  }
  return absl::DataLossError(
      absl::StrCat("corrupt: its ", key, " is ", Excerpt(text)));
}

// Damage to one of these keys must not make it pass for plain weights.
bool IsCheckpoint(const Texts& texts) {
  return texts.contains(kVersionKey) || texts.contains(kChecksumKey);
}

absl::Status CheckFormat(const Texts& texts) {
  PARDEV_ASSIGN_OR_RETURN(const int64_t version, CountAt(texts, kVersionKey));
  if (version <= kVersion) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("its format version ", version, " is newer than ", kVersion,
                   ", the last that this release reads; upgrade pardev"));
}

absl::Status Verify(const SafetensorsHeader& header,
                    const std::map<std::string, uint32_t>& crcs) {
  const Texts& texts = header.metadata;
  Checksum checksum(texts);
  for (const auto& [name, entry] : header.entries) {
    checksum.AddTensor(name, entry.type, entry.shape, crcs.at(name),
                       entry.end - entry.begin);
  }
  PARDEV_ASSIGN_OR_RETURN(const std::string stored,
                          TextAt(texts, kChecksumKey));
  if (stored == checksum.ToString()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("corrupt, or edited since it was saved: its checksum is ",
                   Excerpt(stored), ", but its contents give ",
                   Excerpt(checksum.ToString())));
}

}  // namespace

absl::StatusOr<std::optional<CheckpointMetadata>> DecodeMetadata(
    const Texts& texts) {
  if (!IsCheckpoint(texts)) return std::nullopt;
  CheckpointMetadata metadata;
  for (const auto& [key, count] : CountsOf(metadata)) {
    PARDEV_ASSIGN_OR_RETURN(*count, CountAt(texts, key));
  }
  PARDEV_ASSIGN_OR_RETURN(metadata.optimizer, TextAt(texts, kOptimizerKey));
  for (const auto& [key, value] : texts) {
    if (absl::string_view name = key; absl::ConsumePrefix(&name, kNotePrefix)) {
      metadata.progress.notes[std::string(name)] = value;
    }
  }
  return metadata;
}

absl::StatusOr<Texts> EncodeMetadata(const CheckpointMetadata& metadata) {
  Texts texts = {{kVersionKey, absl::StrCat(kVersion)},
                 {kOptimizerKey, metadata.optimizer}};
  for (const auto& [key, count] : CountsOf(metadata)) {
    if (*count < 0 || *count > kMaxCount) {
      return absl::InvalidArgumentError(
          absl::StrCat(key, " must be from 0 to 2^48, but is ", *count));
    }
    texts[key] = absl::StrCat(*count);
  }
  for (const auto& [name, value] : metadata.progress.notes) {
    texts[kNotePrefix + name] = value;
  }
  return texts;
}

void AddChecksum(Snapshot& snapshot) {
  Checksum checksum(snapshot.metadata);
  for (const auto& [name, value] : snapshot.values) {
    checksum.AddTensor(name, std::string(SafetensorsTypeName(value.spec.dtype)),
                       value.spec.shape, ExtendCrc32(0, value.bytes),
                       value.bytes.size());
  }
  snapshot.metadata[kChecksumKey] = checksum.ToString();
}

absl::StatusOr<StoredCheckpoint> ReadCheckpoint(
    SafetensorsReader& reader, Device& device,
    absl::FunctionRef<bool(const std::string&)> wanted) {
  StoredCheckpoint file = {reader.header()};
  SafetensorsReader::Specs specs;
  for (const auto& [name, entry] : file.header.entries) {
    const absl::StatusOr<TensorSpec> spec = entry.Spec(name);
    if (spec.ok() && wanted(name)) specs[name] = *spec;
  }
  if (!IsCheckpoint(file.header.metadata)) {
    PARDEV_ASSIGN_OR_RETURN(file.tensors, reader.Read(device, specs));
    return file;
  }
  // First, since a later format may have another checksum.
  PARDEV_RETURN_IF_ERROR(CheckFormat(file.header.metadata));
  std::map<std::string, uint32_t> crcs;
  const auto sum = [&](const std::string& name,
                       absl::Span<const std::byte> bytes) {
    crcs[name] = ExtendCrc32(0, bytes);
  };
  PARDEV_ASSIGN_OR_RETURN(file.tensors, reader.Read(device, specs, sum));
  PARDEV_RETURN_IF_ERROR(Verify(file.header, crcs));
  return file;
}

}  // namespace pardev::internal
