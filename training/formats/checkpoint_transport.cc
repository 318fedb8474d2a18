#include "training/formats/checkpoint_transport.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/file.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/processes.h"
#include "training/formats/safetensors_header.h"

namespace pardev::internal {
namespace {

// Bounds the memory that a broadcast takes on each device.
constexpr size_t kPieceSize = size_t{16} << 20;

TensorSpec BytesSpec(uint64_t size) {
  return {DType::kUint8, {static_cast<int64_t>(size)}};
}

absl::StatusOr<HostBytes> ReadWhole(const std::filesystem::path& path) {
  PARDEV_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  PARDEV_ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  const auto read = [&](uint64_t offset, absl::Span<std::byte> bytes) {
    return file.ReadAt(offset, bytes);
  };
  PARDEV_RETURN_IF_ERROR(ReadSafetensorsHeader(size, read).status());
  PARDEV_ASSIGN_OR_RETURN(HostBytes whole,
                          HostBytes::Allocate(BytesSpec(size)));
  PARDEV_RETURN_IF_ERROR(read(0, whole.bytes()));
  return whole;
}

// Replaces `whole`, which only a process's first replica touches, with that of
// the first process.
absl::Status Broadcast(Replica& replica, HostBytes& whole) {
  const bool sends = replica.rank() == 0;
  const bool keeps = !sends && replica.local_rank() == 0;
  PARDEV_ASSIGN_OR_RETURN(
      Tensor length,
      MakeScalar<uint64_t>(replica.device(), sends ? whole.bytes().size() : 0));
  PARDEV_ASSIGN_OR_RETURN(length, replica.Broadcast(length));
  PARDEV_ASSIGN_OR_RETURN(const uint64_t size, ToScalar<uint64_t>(length));
  if (keeps) {
    PARDEV_ASSIGN_OR_RETURN(whole, HostBytes::Allocate(BytesSpec(size)));
  }
  const std::vector<std::byte> blank(sends ? 0 : std::min(size, kPieceSize));
  for (size_t offset = 0; offset < size; offset += kPieceSize) {
    const size_t count = std::min(kPieceSize, size - offset);
    const std::byte* source = sends ? &whole.bytes()[offset] : blank.data();
    PARDEV_ASSIGN_OR_RETURN(
        Tensor piece,
        replica.device().CopyFromHost(BytesSpec(count), {source, count}));
    PARDEV_ASSIGN_OR_RETURN(piece, replica.Broadcast(piece));
    if (keeps) {
      PARDEV_RETURN_IF_ERROR(
          piece->CopyToHost(whole.bytes().subspan(offset, count)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> FirstProcessSees(ParallelDevice& device,
                                      const std::filesystem::path& file) {
  std::error_code error;
  const bool seen = std::filesystem::exists(file, error);
  PARDEV_RETURN_IF_ERROR(ShareStatus(
      device, error && device.first_rank() == 0
                  ? absl::ErrnoToStatus(error.value(), "cannot look for it")
                  : absl::OkStatus()));
  if (device.global_size() == device.size()) return seen;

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

absl::StatusOr<HostBytes> FetchSafetensors(ParallelDevice& device,
                                           const std::filesystem::path& file) {
  PARDEV_RETURN_IF_ERROR(FirstProcessSees(device, file).status());
  absl::StatusOr<HostBytes> whole = HostBytes();
  if (device.first_rank() == 0) {
    whole = CatchExceptions([&] { return ReadWhole(file); });
  }
  PARDEV_RETURN_IF_ERROR(ShareStatus(device, whole.status()));
  if (device.global_size() > device.size()) {
    PARDEV_RETURN_IF_ERROR(device.Run(
        [&](Replica& replica) { return Broadcast(replica, *whole); }));
  }
  return whole;
}

}  // namespace pardev::internal
