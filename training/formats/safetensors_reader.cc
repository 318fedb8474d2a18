#include "training/formats/safetensors_reader.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/input_file.h"
#include "io/transfer.h"
#include "nlohmann/json.hpp"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/tensor_bytes.h"

namespace pardev::internal {
namespace {

// Bytes that cannot go straight into a tensor wait in this much host memory, or
// one tensor's worth.
constexpr uint64_t kStagingBytes = uint64_t{64} << 20;
constexpr uint64_t kLargestIndex = 100'000'000;
constexpr int kShardsOpenedAtOnce = 16;

absl::Status InShard(const std::string& name, const absl::Status& status) {
  return status.ok() || name.empty() ? status
                                     : WithContext(status, Excerpt(name));
}

absl::StatusOr<SafetensorsHeader> HeaderOf(InputFile& file,
                                           const IoOptions& io) {
  absl::StatusOr<SafetensorsHeader> header = ReadSafetensorsHeader(
      file.size(), [&](uint64_t offset, absl::Span<std::byte> bytes) {
        return file.Read({{offset, bytes}}, io);
      });
  if (!header.ok()) file.reader().DropCache();
  return header;
}

// The one index of a folder, or else its one safetensors file.
absl::StatusOr<std::string> ChooseFile(const std::vector<std::string>& names) {
  for (const char* suffix : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    for (const std::string& name : names) {
      if (name.ends_with(suffix) && name[0] != '.') found.push_back(name);
    }
    if (found.size() == 1) return found[0];
    if (found.empty()) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "is a directory with ", ListFirstFew(found), "; name one of them"));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "is a directory without a safetensors file", kConversionAdvice));
}

// Each shard's name, with those of its tensors.
absl::StatusOr<std::map<std::string, std::vector<std::string>>> ParseIndex(
    const std::string& text) {
  const auto root = nlohmann::json::parse(text, nullptr, false);
  const auto map = root.find("weight_map");
  if (map == root.end() || !map->is_object()) {
    return absl::InvalidArgumentError(
        "not an index of safetensors files, which is JSON with a weight_map");
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, value] : map->items()) {
    const std::string shard = value.is_string() ? value : "";
    if (shard.empty() || shard[0] == '/' ||
        absl::StrContains("/" + shard + "/", "/../")) {
      return absl::DataLossError(absl::StrCat("corrupt index: ", Excerpt(name),
                                              " is in no file of its folder"));
    }
    shards[shard].push_back(name);
  }
  return shards;
}

}  // namespace

absl::StatusOr<SafetensorsReader> SafetensorsReader::Open(
    const std::string& url, const IoOptions& io) {
  SafetensorsReader reader;
  reader.io_ = io;
  PARDEV_RETURN_IF_ERROR(reader.OpenAny(url, ""));
  return reader;
}

// `name` is set for the file that has been chosen in a folder.
absl::Status SafetensorsReader::OpenAny(const std::string& url,
                                        const std::string& name) {
  absl::StatusOr<InputFile> file = InputFile::Open(url, io_);
  if (name.empty() && (absl::IsNotFound(file.status()) ||
                       absl::IsFailedPrecondition(file.status()))) {
    const auto names = ListFolder(url, io_);
    if (!names.ok()) {
      const bool is_file = absl::IsNotFound(names.status()) ||
                           absl::IsFailedPrecondition(names.status()) ||
                           absl::IsPermissionDenied(names.status());
      return is_file ? file.status() : names.status();
    }
    PARDEV_ASSIGN_OR_RETURN(const std::string chosen, ChooseFile(*names));
    return InShard(
        chosen,
        OpenAny(url + (url.ends_with('/') ? "" : "/") + chosen, chosen));
  }
  PARDEV_RETURN_IF_ERROR(file.status());
  version_ = file->reader().info().version;
  absl::StatusOr<SafetensorsHeader> header = HeaderOf(*file, io_);
  if (absl::IsInvalidArgument(header.status()) && url.ends_with(".json") &&
      file->size() <= kLargestIndex) {
    return OpenIndexed(*std::move(file), url.substr(0, url.rfind('/') + 1));
  }
  PARDEV_ASSIGN_OR_RETURN(header_, std::move(header));
  shards_.push_back({name, *std::move(file), header_});
  return absl::OkStatus();
}

absl::Status SafetensorsReader::OpenIndexed(InputFile index,
                                            const std::string& folder) {
  std::string text(index.size(), '\0');
  PARDEV_RETURN_IF_ERROR(index.reader().Read(
      0, {{reinterpret_cast<std::byte*>(text.data()), text.size()}}, io_));
  const auto contents = ParseIndex(text);
  index.reader().DropCache();
  PARDEV_RETURN_IF_ERROR(contents.status());
  for (const auto& [name, tensors] : *contents) shards_.push_back({name});
  const auto open = [&](Shard& shard, const IoOptions& io) -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(shard.file,
                            InputFile::Open(folder + shard.name, io));
    PARDEV_ASSIGN_OR_RETURN(shard.header, HeaderOf(shard.file, io));
    return absl::OkStatus();
  };
  const absl::Status opened =
      ParallelFor(shards_.size(), kShardsOpenedAtOnce, io_,
                  [&](size_t i, const IoOptions& io) {
                    return InShard(shards_[i].name, open(shards_[i], io));
                  });
  // The index is there, so this must not pass for no file at all.
  if (absl::IsNotFound(opened)) return absl::DataLossError(opened.message());
  PARDEV_RETURN_IF_ERROR(opened);
  for (Shard& shard : shards_) {
    // The index decides which of a shard's tensors count.
    std::map<std::string, SafetensorsEntry> listed;
    for (const std::string& name : contents->at(shard.name)) {
      if (!listed.insert(shard.header.entries.extract(name)).inserted) {
        return absl::DataLossError(absl::StrCat(
            "corrupt index: ", Excerpt(shard.name), " has no ", Excerpt(name)));
      }
    }
    header_.entries.insert(listed.begin(), listed.end());
    header_.metadata.merge(shard.header.metadata);
    shard.header.entries = std::move(listed);
  }
  return absl::OkStatus();
}

absl::StatusOr<SafetensorsReader::Named> SafetensorsReader::Read(
    Device& device, const Specs& specs, const Visitor& visit) {
  Named tensors;
  for (Shard& shard : shards_) {
    PARDEV_RETURN_IF_ERROR(
        InShard(shard.name, ReadShard(shard, device, specs, visit, tensors)));
  }
  return tensors;
}

absl::Status SafetensorsReader::ReadShard(Shard& shard, Device& device,
                                          const Specs& specs,
                                          const Visitor& visit,
                                          Named& tensors) const {
  struct Item {
    const std::string* name;
    const SafetensorsEntry* entry;
    const TensorSpec* spec;  // Null if it is only visited.
    HostBytes staged;
  };
  std::vector<Item> items;
  for (const auto& [name, entry] : shard.header.entries) {
    const auto spec = specs.find(name);
    if (spec != specs.end() || visit) {
      items.push_back(
          {&name, &entry, spec != specs.end() ? &spec->second : nullptr});
    }
  }
  std::ranges::sort(items, {},
                    [](const Item& item) { return item.entry->begin; });
  // A bool in a file may be any byte, which CopyFromHost deals with.
  const auto is_direct = [&](const Item& item) {
    return item.spec != nullptr && device.traits().host_memory &&
           item.spec->dtype != DType::kBool;
  };
  for (absl::Span<Item> rest = absl::MakeSpan(items); !rest.empty();) {
    std::vector<InputFile::Range> ranges;
    uint64_t staged = 0;
    for (Item& item : rest) {
      const uint64_t size = item.entry->end - item.entry->begin;
      void* data = nullptr;
      if (is_direct(item)) {
        PARDEV_ASSIGN_OR_RETURN(Allocation made, device.Allocate(*item.spec));
        tensors[*item.name] = std::move(made.tensor);
        data = made.data;
      } else {
        if (staged > 0 && staged + size > kStagingBytes) break;
        staged += size;
        PARDEV_ASSIGN_OR_RETURN(item.staged,
                                HostBytes::Allocate(BytesSpec(size)));
        data = item.staged.bytes().data();
      }
      ranges.push_back({shard.header.data_offset + item.entry->begin,
                        {static_cast<std::byte*>(data), size}});
    }
    PARDEV_RETURN_IF_ERROR(shard.file.Read(ranges, io_));
    for (const InputFile::Range& range : ranges) {
      const Item item = std::move(rest.front());
      rest.remove_prefix(1);
      if (visit) visit(*item.name, range.bytes);
      if (item.spec == nullptr || is_direct(item)) continue;
      PARDEV_ASSIGN_OR_RETURN(tensors[*item.name],
                              device.CopyFromHost(*item.spec, range.bytes));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SafetensorsReader::Named> SafetensorsReader::Map(
    Device& device, const Specs& specs) {
  Named tensors;
  for (const Shard& shard : shards_) {
    const auto region = shard.file.reader().Map(io_);
    if (absl::IsUnimplemented(region.status())) return Read(device, specs);
    PARDEV_RETURN_IF_ERROR(InShard(shard.name, region.status()));
    const std::byte* const data = region->get() + shard.header.data_offset;
    for (const auto& [name, entry] : shard.header.entries) {
      if (!specs.contains(name)) continue;
      PARDEV_ASSIGN_OR_RETURN(
          tensors[name],
          device.BorrowFromHost(specs.at(name),
                                {data + entry.begin, entry.end - entry.begin},
                                *region));
    }
  }
  return tensors;
}

void SafetensorsReader::DropCache() const {
  for (const Shard& shard : shards_) shard.file.reader().DropCache();
}

}  // namespace pardev::internal
