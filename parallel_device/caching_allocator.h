#ifndef PARDEV_PARALLEL_DEVICE_CACHING_ALLOCATOR_H_
#define PARDEV_PARALLEL_DEVICE_CACHING_ALLOCATOR_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <optional>

#include "absl/status/statusor.h"

namespace pardev::internal {

// Host memory, aligned to 64 bytes, that keeps freed blocks for reuse. It takes
// no lock, so a block may be freed on any thread and in the child of a fork.
class CachingAllocator {
 public:
  // `limit` bounds the blocks in use and in the cache together.
  CachingAllocator(std::optional<size_t> limit, size_t cache_limit);
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  // Every block must have been freed.
  ~CachingAllocator() { EmptyCache(); }

  // RESOURCE_EXHAUSTED if there is no room, even with the cache emptied.
  absl::StatusOr<void*> Allocate(size_t bytes);
  void Free(void* block, size_t bytes);

  // Releases the blocks that are kept for reuse.
  void EmptyCache();

  size_t cached_bytes() const { return cached_; }

 private:
  // Blocks come in four sizes per doubling. Those up to 16 GiB are cached.
  static constexpr size_t kCachedClasses = 108;
  static constexpr size_t kBlocksPerClass = 16;

  absl::StatusOr<void*> Obtain(size_t capacity);
  void Release(void* block, size_t capacity);
  bool Keep(void* block, size_t size_class);

  const size_t limit_;
  const size_t cache_limit_;
  std::atomic<size_t> held_ = 0;
  std::atomic<size_t> cached_ = 0;
  std::array<std::array<std::atomic<void*>, kBlocksPerClass>, kCachedClasses>
      cache_ = {};
};

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_CACHING_ALLOCATOR_H_
