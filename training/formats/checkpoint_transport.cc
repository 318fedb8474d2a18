#include "training/formats/checkpoint_transport.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "io/buffers.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/formats/checkpoint_format.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/tensor_bytes.h"

namespace pardev::internal {
namespace {

// Bounds the memory that a broadcast takes on each device.
constexpr size_t kPieceSize = size_t{4} << 20;

// Rank 0 gives `source`, and a replica that wants the bytes, `destination`.
absl::Status BroadcastBytes(Replica& replica, size_t size,
                            absl::Span<const std::byte> source,
                            absl::Span<std::byte> destination) {
  const std::vector<std::byte> blank(
      std::min(size - source.size(), kPieceSize));
  for (size_t offset = 0; offset < size; offset += kPieceSize) {
    const size_t count = std::min(kPieceSize, size - offset);
    const std::byte* bytes = source.empty() ? blank.data() : &source[offset];
    PARDEV_ASSIGN_OR_RETURN(
        Tensor piece,
        replica.device().CopyFromHost(BytesSpec(count), {bytes, count}));
    PARDEV_ASSIGN_OR_RETURN(piece, replica.Broadcast(piece));
    if (destination.empty()) continue;
    PARDEV_RETURN_IF_ERROR(
        piece->CopyToHost(destination.subspan(offset, count)));
  }
  return absl::OkStatus();
}

// Returns the header that rank 0's tensors would have as a file.
absl::StatusOr<SafetensorsHeader> BroadcastHeader(
    Replica& replica, const StoredCheckpoint& file) {
  std::string text;
  std::vector<uint64_t> sizes(2);  // Of the header, and of the data.
  if (replica.rank() == 0) {
    std::map<std::string, TensorSpec> specs;
    for (const auto& [name, tensor] : file.tensors) {
      PARDEV_ASSIGN_OR_RETURN(specs[name], tensor->spec());
      sizes[1] += *specs[name].ByteSize();
    }
    PARDEV_ASSIGN_OR_RETURN(
        EncodedSafetensorsHeader header,
        EncodeSafetensorsHeader(specs, file.header.metadata));
    text = std::move(header.bytes);
    sizes[0] = text.size();
  }
  PARDEV_ASSIGN_OR_RETURN(Tensor shared,
                          MakeTensor<uint64_t>(replica.device(), sizes));
  PARDEV_ASSIGN_OR_RETURN(shared, replica.Broadcast(shared));
  PARDEV_ASSIGN_OR_RETURN(sizes, ToVector<uint64_t>(shared));
  std::vector<std::byte> bytes(sizes[0]);
  PARDEV_RETURN_IF_ERROR(BroadcastBytes(replica, bytes.size(), AsBytes(text),
                                        absl::MakeSpan(bytes)));
  return ReadSafetensorsHeader(
      sizes[0] + sizes[1], [&](uint64_t offset, absl::Span<std::byte> part) {
        std::memcpy(part.data(), &bytes[offset], part.size());
        return absl::OkStatus();
      });
}

// Only a process's first replica touches `file`.
absl::Status Broadcast(Replica& replica, StoredCheckpoint& file) {
  const bool keeps = replica.rank() != 0 && replica.local_rank() == 0;
  PARDEV_ASSIGN_OR_RETURN(SafetensorsHeader header,
                          BroadcastHeader(replica, file));
  for (const auto& [name, entry] : header.entries) {
    const size_t size = entry.end - entry.begin;
    const auto send = [&](absl::Span<const std::byte> bytes) {
      return BroadcastBytes(replica, size, bytes, {});
    };
    const auto receive = [&](absl::Span<std::byte> bytes) {
      return BroadcastBytes(replica, size, {}, bytes);
    };
    if (keeps) {
      PARDEV_ASSIGN_OR_RETURN(
          file.tensors[name],
          TensorFromBytes(replica.device(), *entry.Spec(name), receive));
    } else {
      PARDEV_RETURN_IF_ERROR(replica.rank() == 0
                                 ? WithBytesOf(*file.tensors.at(name), send)
                                 : receive({}));
    }
  }
  if (keeps) file.header = std::move(header);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> ShareExistence(ParallelDevice& device,
                                    const std::filesystem::path& file,
                                    bool seen) {
  if (device.global_size() == device.size()) return seen;
  if (std::error_code unseen; device.first_rank() != 0) {
    seen = std::filesystem::exists(file, unseen);
  }
  std::vector<bool> by_rank;
  PARDEV_RETURN_IF_ERROR(device.Run([&](Replica& replica) -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(Tensor flags, MakeScalar(replica.device(), seen));
    PARDEV_ASSIGN_OR_RETURN(flags, replica.AllGather(flags));
    if (replica.local_rank() == 0) {
      PARDEV_ASSIGN_OR_RETURN(by_rank, ToVector<bool>(flags));
    }
    return absl::OkStatus();
  }));
  const auto first = std::find(by_rank.begin(), by_rank.end(), true);
  if (first == by_rank.end()) return false;
  if (first == by_rank.begin()) return true;
  return absl::FailedPreconditionError(absl::StrCat(
      "the process of rank ", first - by_rank.begin(),
      " sees it, but that of rank 0, which reads and writes it, does not; "
      "copy it to that host, or use a shared file system"));
}

absl::Status ShareCheckpoint(ParallelDevice& device, StoredCheckpoint& file) {
  if (device.global_size() == device.size()) return absl::OkStatus();
  return device.Run([&](Replica& replica) { return Broadcast(replica, file); });
}

}  // namespace pardev::internal
