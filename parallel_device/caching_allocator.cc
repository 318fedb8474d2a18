#include "parallel_device/caching_allocator.h"

#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <optional>

#include "absl/base/config.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace pardev::internal {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

// 64, 128, 192, 256, 320, 384, 448, 512, 640, 768 and so on.
constexpr size_t CapacityOf(size_t size_class) {
  if (size_class < 4) return (size_class + 1) * kAlignment;
  return (5 + (size_class % 4)) * (kAlignment << ((size_class / 4) - 1));
}

// The smallest class that holds `bytes`, which is not 0.
constexpr size_t ClassOf(size_t bytes) {
  const size_t units = (bytes - 1) / kAlignment;
  if (units < 4) return units;
  const size_t shift = std::bit_width(units) - 3;
  return (4 * shift) + (units >> shift);
}

// Adds `amount` to `total`, unless that would take it past `limit`.
bool AddWithin(std::atomic<size_t>& total, size_t amount, size_t limit) {
  size_t before = total.load();
  while (amount <= limit - before) {
    if (total.compare_exchange_weak(before, before + amount)) return true;
  }
  return false;
}

// Lets AddressSanitizer see past the cache: only `used` bytes may be touched.
void MarkUsed([[maybe_unused]] void* block, [[maybe_unused]] size_t used,
              [[maybe_unused]] size_t capacity) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  ASAN_POISON_MEMORY_REGION(block, capacity);
  ASAN_UNPOISON_MEMORY_REGION(block, used);
#endif
}

// Maps memory that starts at a huge page's boundary. Null on failure.
void* MapHuge(size_t bytes) {
  void* mapping = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const size_t head = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  std::byte* block = static_cast<std::byte*>(mapping) + head;
  if (head > 0) munmap(mapping, head);
  munmap(block + bytes, kHugePage - head);
  madvise(block, bytes, MADV_HUGEPAGE);  // Only a hint.
  return block;
}

}  // namespace

CachingAllocator::CachingAllocator(std::optional<size_t> limit,
                                   size_t cache_limit)
    : limit_(limit.value_or(std::numeric_limits<size_t>::max())),
      cache_limit_(cache_limit) {}

absl::StatusOr<void*> CachingAllocator::Allocate(size_t bytes) {
  const size_t size_class = ClassOf(bytes);
  const size_t capacity = CapacityOf(size_class);
  if (size_class < kCachedClasses) {
    for (std::atomic<void*>& slot : cache_[size_class]) {
      if (slot.load(std::memory_order_relaxed) == nullptr) continue;
      if (void* block = slot.exchange(nullptr)) {
        cached_ -= capacity;
        MarkUsed(block, bytes, capacity);
        return block;
      }
    }
  }
  absl::StatusOr<void*> block = Obtain(capacity);
  if (!block.ok()) {
    EmptyCache();
    block = Obtain(capacity);
  }
  if (block.ok()) MarkUsed(*block, bytes, capacity);
  return block;
}

void CachingAllocator::Free(void* block, size_t bytes) {
  const size_t size_class = ClassOf(bytes);
  if (!Keep(block, size_class)) Release(block, CapacityOf(size_class));
}

absl::StatusOr<void*> CachingAllocator::Obtain(size_t capacity) {
  if (!AddWithin(held_, capacity, limit_)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("its memory limit is ", limit_, " bytes, of which ",
                     held_.load(), " are in use"));
  }
  void* block = capacity >= kHugePage
                    ? MapHuge(capacity)
                    : std::aligned_alloc(kAlignment, capacity);
  if (block != nullptr) return block;
  held_ -= capacity;
  return absl::ResourceExhaustedError("the system is out of memory");
}

void CachingAllocator::Release(void* block, size_t capacity) {
  MarkUsed(block, capacity, capacity);
  if (capacity >= kHugePage) {
    munmap(block, capacity);
  } else {
    std::free(block);
  }
  held_ -= capacity;
}

bool CachingAllocator::Keep(void* block, size_t size_class) {
  const size_t capacity = CapacityOf(size_class);
  if (size_class >= kCachedClasses || capacity > cache_limit_) return false;
  if (!AddWithin(cached_, capacity, cache_limit_)) {
    EmptyCache();  // Or sizes no longer in use would fill it for good.
    if (!AddWithin(cached_, capacity, cache_limit_)) return false;
  }
  MarkUsed(block, 0, capacity);
  for (std::atomic<void*>& slot : cache_[size_class]) {
    void* empty = nullptr;
    if (slot.load(std::memory_order_relaxed) == nullptr &&
        slot.compare_exchange_strong(empty, block)) {
      return true;
    }
  }
  cached_ -= capacity;
  return false;
}

void CachingAllocator::EmptyCache() {
  for (size_t size_class = 0; size_class < kCachedClasses; ++size_class) {
    for (std::atomic<void*>& slot : cache_[size_class]) {
      if (slot.load(std::memory_order_relaxed) == nullptr) continue;
      if (void* block = slot.exchange(nullptr)) {
        cached_ -= CapacityOf(size_class);
        Release(block, CapacityOf(size_class));
      }
    }
  }
}

}  // namespace pardev::internal
