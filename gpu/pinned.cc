#include "gpu/pinned.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/notifier.h"
#include "gpu/launch_counts.h"
#include "gpu/runtime.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {

absl::StatusOr<void*> AllocatePinned(size_t bytes) {
  constexpr size_t kSlabBytes = 64 << 10;
  static std::mutex mutex;
  static absl::Span<std::byte> unused;
  bytes = (bytes + kCacheAlignment - 1) / kCacheAlignment * kCacheAlignment;
  AwaitPeerLaunches();
  const std::scoped_lock lock(mutex);
  if (unused.size() < bytes) {
    const size_t size = std::max(bytes, kSlabBytes);
    void* slab = nullptr;
    PARDEV_RETURN_IF_ERROR(Check(
        cudaHostAlloc(&slab, size, cudaHostAllocPortable | cudaHostAllocMapped),
        "allocating pinned host memory"));
    if (size == bytes) return slab;
    unused = {static_cast<std::byte*>(slab), size};
  }
  void* const start = unused.data();
  unused.remove_prefix(bytes);
  return start;
}

}  // namespace pardev::internal::cuda
