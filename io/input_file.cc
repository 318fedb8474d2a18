#include "io/input_file.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "io/checksum.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

constexpr uint64_t kSmallestPart = uint64_t{1} << 20;
constexpr int kFetchesOfADamagedFile = 3;

// What one request reads.
struct ReadPart {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::vector<absl::Span<std::byte>> buffers;
  Crc32c crc;
};

std::vector<ReadPart> PartsOf(absl::Span<const InputFile::Range> ranges,
                              int connections) {
  uint64_t total = 0;
  for (const InputFile::Range& range : ranges) total += range.bytes.size();
  // Parts end where those of an upload did, which spares the server work.
  const uint64_t limit = std::clamp(std::bit_floor(total / connections),
                                    kSmallestPart, kPartBytes);
  std::vector<ReadPart> parts;
  for (auto [offset, bytes] : ranges) {
    while (!bytes.empty()) {
      if (parts.empty() || offset % limit == 0 ||
          parts.back().offset + parts.back().size != offset) {
        parts.push_back({offset});
      }
      ReadPart& part = parts.back();
      const size_t count =
          part.buffers.emplace_back(bytes.subspan(0, limit - (offset % limit)))
              .size();
      part.size += count;
      offset += count;
      bytes.remove_prefix(count);
    }
  }
  return parts;
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::string& url,
                                          const IoOptions& io) {
  PARDEV_ASSIGN_OR_RETURN(const TransferSettings settings,
                          TransferSettings::FromEnvironment());
  PARDEV_ASSIGN_OR_RETURN(FileSystem* const system, FileSystemFor(url));
  InputFile file;
  file.connections_ = settings.connections;
  PARDEV_ASSIGN_OR_RETURN(file.reader_, system->Open(url, io));
  return file;
}

absl::Status InputFile::Read(absl::Span<const Range> ranges,
                             const IoOptions& io) {
  const FileInfo& info = reader_->info();
  std::vector<ReadPart> parts = PartsOf(ranges, connections_);
  const auto fetch = [&](size_t index, const IoOptions& own) -> absl::Status {
    ReadPart& part = parts[index];
    PARDEV_RETURN_IF_ERROR(reader_->Read(part.offset, part.buffers, own));
    part.crc = {};
    if (info.crc32c) {
      for (const auto buffer : part.buffers) part.crc.Add(buffer);
    }
    return absl::OkStatus();
  };
  for (int fetches = 0; fetches < kFetchesOfADamagedFile; ++fetches) {
    PARDEV_RETURN_IF_ERROR(ParallelFor(parts.size(), connections_, io, fetch));
    Crc32c prefix = prefix_;
    for (const ReadPart& part : parts) {
      if (part.offset == prefix.size()) prefix.Add(part.crc);
    }
    if (prefix.size() < info.size ||
        info.crc32c.value_or(prefix.value()) == prefix.value()) {
      prefix_ = prefix;
      return absl::OkStatus();
    }
    reader_->DropCache();
  }
  return absl::DataLossError(
      "corrupt: what arrived does not have the CRC32C that the store keeps");
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& url,
                                                    const IoOptions& io) {
  PARDEV_ASSIGN_OR_RETURN(FileSystem* const system, FileSystemFor(url));
  return system->List(url, io);
}

std::string WithoutSecrets(std::string url) {
  const size_t scheme = url.find("://");
  if (scheme == std::string::npos) return url;
  if (const size_t query = url.find('?');
      url.starts_with("http") && query != std::string::npos) {
    url.replace(query, std::string::npos, "?...");
  }
  // A secret key may hold slashes.
  const size_t user = scheme + 3;
  const size_t colon = url.find_first_of(":/", user);
  const size_t at = url.find('@', colon);
  if (at != std::string::npos && url[colon] == ':')
    url.replace(user, at - user, "...");
  return url;
}

}  // namespace pardev::internal
