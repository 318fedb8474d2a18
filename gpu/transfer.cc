#include "gpu/transfer.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpu/buffer.h"
#include "gpu/pinned.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

constexpr size_t kSegmentSize = size_t{1} << 20;
constexpr size_t kSegments = 8;
constexpr size_t kAlignment = 256;

std::mutex spare_mutex;

// A ring of pinned memory that serves one stream at a time. It is never freed.
class Staging {
 public:
  struct Return {
    void operator()(Staging* staging) const {
      const std::lock_guard lock(spare_mutex);
      Spare().push_back(staging);
    }
  };
  using Lease = std::unique_ptr<Staging, Return>;

  static absl::StatusOr<Lease> For(Stream& stream) {
    const DeviceScope scope(stream.ordinal());
    PARDEV_RETURN_IF_ERROR(scope.status());
    Staging* staging = TakeSpare(stream);
    if (staging == nullptr) {
      auto made = std::make_unique<Staging>();
      for (Event& event : made->segment_ends_) {
        PARDEV_ASSIGN_OR_RETURN(event, Event::Create(stream.ordinal()));
      }
      PARDEV_ASSIGN_OR_RETURN(made->memory_,
                              AllocatePinned(kSegments * kSegmentSize));
      staging = made.release();
    }
    staging->stream_ = stream.shared_from_this();
    return Lease(staging);
  }

  // Up to kSegmentSize bytes, for a copy that is enqueued before the next call.
  absl::StatusOr<char*> Take(size_t bytes, absl::Duration timeout) {
    if (used_ + bytes > kSegmentSize) {
      const size_t next = (segment_ + 1) % kSegments;
      PARDEV_RETURN_IF_ERROR(segment_ends_[segment_].Record(*stream_));
      if (!segment_ends_[next].IsDone().value_or(false)) {
        PARDEV_RETURN_IF_ERROR(stream_->Await(segment_ends_[next], timeout));
      }
      segment_ = next;
      used_ = 0;
    }
    char* start = static_cast<char*>(memory_) + segment_ * kSegmentSize + used_;
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    return start;
  }

 private:
  static std::vector<Staging*>& Spare() {
    static auto* const spare = new std::vector<Staging*>;
    return *spare;
  }

  static Staging* TakeSpare(const Stream& stream) {
    const std::lock_guard lock(spare_mutex);
    std::vector<Staging*>& spare = Spare();
    auto found = std::ranges::find_if(spare, [&](const Staging* staging) {
      return staging->stream_.get() == &stream;
    });
    if (found == spare.end()) {
      found = std::ranges::find_if(spare, [&](const Staging* staging) {
        return staging->stream_->ordinal() == stream.ordinal() &&
               staging->stream_->IsIdle();
      });
    }
    if (found == spare.end()) return nullptr;
    Staging* staging = *found;
    spare.erase(found);
    return staging;
  }

  std::shared_ptr<Stream> stream_;
  void* memory_ = nullptr;
  std::array<Event, kSegments> segment_ends_;
  size_t segment_ = 0;
  size_t used_ = 0;
};

}  // namespace

absl::Status Upload(Stream& stream, void* device, const void* host,
                    size_t bytes, absl::Duration timeout) {
  if (bytes == 0) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const Staging::Lease staging, Staging::For(stream));
  for (size_t done = 0; done < bytes; done += kSegmentSize) {
    const size_t size = std::min(kSegmentSize, bytes - done);
    PARDEV_ASSIGN_OR_RETURN(char* const pinned, staging->Take(size, timeout));
    PARDEV_RETURN_IF_ERROR(stream.Pace(timeout));
    std::memcpy(pinned, static_cast<const char*>(host) + done, size);
    PARDEV_RETURN_IF_ERROR(
        Copy(stream, static_cast<char*>(device) + done, pinned, size));
  }
  return absl::OkStatus();
}

absl::Status Download(Stream& stream, void* host, const void* device,
                      size_t bytes, absl::Duration timeout) {
  if (bytes == 0) return stream.status();
  const Stream::Position start = stream.position();
  PARDEV_ASSIGN_OR_RETURN(const Staging::Lease staging, Staging::For(stream));
  for (size_t done = 0; done < bytes; done += kSegmentSize) {
    const size_t size = std::min(kSegmentSize, bytes - done);
    PARDEV_ASSIGN_OR_RETURN(char* const pinned, staging->Take(size, timeout));
    PARDEV_RETURN_IF_ERROR(stream.Pace(timeout));
    PARDEV_RETURN_IF_ERROR(
        Copy(stream, pinned, static_cast<const char*>(device) + done, size));
    PARDEV_RETURN_IF_ERROR(
        stream.Synchronize(timeout, [&] { return stream.StatusAt(start); }));
    PARDEV_RETURN_IF_ERROR(stream.StatusAt(start));
    std::memcpy(static_cast<char*>(host) + done, pinned, size);
  }
  return absl::OkStatus();
}

absl::Status Download(Stream& stream, void* host, const Buffer& buffer,
                      absl::Duration timeout) {
  return Download(stream, host, buffer, buffer.get(), buffer.size(), timeout);
}

absl::Status Download(Stream& stream, void* host, const Buffer& buffer,
                      const void* part, size_t bytes, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(buffer.Read(stream));
  PARDEV_RETURN_IF_ERROR(Download(stream, host, part, bytes, timeout));
  return buffer.status();
}

absl::Status Copy(Stream& stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0 || to == from) return absl::OkStatus();
  return stream.Enqueue("copying memory", [&] {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get());
  });
}

absl::Status Fill(Stream& stream, void* device, int value, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return stream.Enqueue("filling memory", [&] {
    return cudaMemsetAsync(device, value, bytes, stream.get());
  });
}

}  // namespace pardev::internal::cuda
