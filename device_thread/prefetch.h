#ifndef PARDEV_DEVICE_THREAD_PREFETCH_H_
#define PARDEV_DEVICE_THREAD_PREFETCH_H_

#include <cstddef>

namespace pardev::internal {

inline constexpr size_t kCacheLine = 64;

// These start to fetch memory from other cores' caches, all lines at once
// rather than one miss after another. They are only hints.

inline void PrefetchForRead(const void* memory, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(memory) + offset);
  }
}

inline void PrefetchForWrite(const void* memory, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kCacheLine) {
    const char* const line = static_cast<const char*>(memory) + offset;
#if defined(__x86_64__)
    // The builtin prefetches for reading unless the target is named.
    asm volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_PREFETCH_H_
