#include "training/formats/checkpoint_format.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/safetensors.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/tensor_bytes.h"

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

  // In the order of their names.
  void AddTensor(const std::string& name, const std::string& type,
                 const Shape& shape, absl::Span<const std::byte> bytes) {
    AddText(name);
    AddText(type);
    AddText(absl::StrJoin(shape, ","));
    Add(bytes.data(), bytes.size());
  }

  std::string ToString() const {
    return absl::StrCat(absl::Hex(crc_, absl::kZeroPad8));
  }

 private:
  void AddText(const std::string& text) { Add(text.c_str(), text.size() + 1); }

  void Add(const void* data, size_t size) {
    // Given a null pointer, zlib starts again.
    if (size > 0) crc_ = crc32_z(crc_, static_cast<const Bytef*>(data), size);
  }

  uLong crc_ = 0;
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

absl::Status Verify(const DecodedCheckpoint& file, const Texts& texts) {
  // First, since a later format may have another checksum.
  PARDEV_ASSIGN_OR_RETURN(const int64_t version, CountAt(texts, kVersionKey));
  if (version > kVersion) {
    return absl::UnimplementedError(absl::StrCat(
        "its format version ", version, " is newer than ", kVersion,
        ", the last that this release reads; upgrade pardev"));
  }
  Checksum checksum(texts);
  for (const auto& [name, entry] : file.entries) {
    checksum.AddTensor(name, entry.type, entry.shape, file.BytesOf(entry));
  }
  PARDEV_ASSIGN_OR_RETURN(const std::string stored,
                          TextAt(texts, kChecksumKey));
  if (stored == checksum.ToString()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("corrupt, or edited since it was saved: its checksum is ",
                   Excerpt(stored), ", but its contents give ",
                   Excerpt(checksum.ToString())));
}

absl::StatusOr<CheckpointMetadata> ParseMetadata(const Texts& texts) {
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

}  // namespace

absl::StatusOr<Safetensors> EncodeCheckpoint(
    std::map<std::string, Tensor> tensors, const CheckpointMetadata& metadata) {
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
  Checksum checksum(texts);
  for (const auto& named : tensors) {
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, named.second->spec());
    const auto add = [&](absl::Span<const std::byte> bytes) {
      checksum.AddTensor(named.first,
                         std::string(SafetensorsTypeName(spec.dtype)),
                         spec.shape, bytes);
      return absl::OkStatus();
    };
    PARDEV_RETURN_IF_ERROR(WithBytesOf(*named.second, add));
  }
  texts[kChecksumKey] = checksum.ToString();
  return Safetensors{std::move(tensors), std::move(texts)};
}

absl::StatusOr<DecodedCheckpoint> DecodeCheckpoint(
    absl::Span<const std::byte> file) {
  const auto read = [&](uint64_t offset, absl::Span<std::byte> bytes) {
    std::copy_n(file.data() + offset, bytes.size(), bytes.data());
    return absl::OkStatus();
  };
  PARDEV_ASSIGN_OR_RETURN(SafetensorsHeader header,
                          ReadSafetensorsHeader(file.size(), read));
  DecodedCheckpoint decoded = {.entries = std::move(header.entries),
                               .data = file.subspan(header.data_offset)};
  // Damage to one of these keys must not make it pass for plain weights.
  if (header.metadata.contains(kVersionKey) ||
      header.metadata.contains(kChecksumKey)) {
    PARDEV_RETURN_IF_ERROR(Verify(decoded, header.metadata));
    PARDEV_ASSIGN_OR_RETURN(decoded.metadata, ParseMetadata(header.metadata));
  }
  return decoded;
}

}  // namespace pardev::internal
