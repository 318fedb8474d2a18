#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <thread>

#include "gtest/gtest.h"
#include "parallel_device/caching_allocator.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

TEST(CachingAllocatorTest, BlocksAreAlignedWritableAndReused) {
  CachingAllocator allocator(std::nullopt, 64 * kMiB);
  for (size_t bytes = 1; bytes < 8 * kMiB; bytes += 1 + (bytes / 3)) {
    ASSERT_OK_AND_ASSIGN(void* block, allocator.Allocate(bytes));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block) % 64, 0);
    std::memset(block, 1, bytes);
    const size_t cached = allocator.cached_bytes();
    allocator.Free(block, bytes);
    const size_t capacity = allocator.cached_bytes() - cached;
    EXPECT_GE(capacity, bytes);
    EXPECT_LE(capacity, bytes + (bytes / 4) + 64);
    ASSERT_OK_AND_ASSIGN(void* again, allocator.Allocate(bytes));
    EXPECT_EQ(again, block);
    allocator.Free(again, bytes);
  }
}

TEST(CachingAllocatorTest, TheCacheIsBounded) {
  CachingAllocator allocator(std::nullopt, kMiB);
  for (size_t bytes = 1000; bytes < 4 * kMiB; bytes += bytes / 4) {
    ASSERT_OK_AND_ASSIGN(void* block, allocator.Allocate(bytes));
    allocator.Free(block, bytes);
    EXPECT_LE(allocator.cached_bytes(), kMiB);
  }
}

TEST(CachingAllocatorTest, TheCacheGivesWayAtTheLimit) {
  CachingAllocator allocator(kMiB, kMiB);
  ASSERT_OK_AND_ASSIGN(void* half, allocator.Allocate(kMiB / 2));
  EXPECT_ERROR(allocator.Allocate(kMiB), kResourceExhausted, "1048576",
               "524288");
  allocator.Free(half, kMiB / 2);
  ASSERT_OK_AND_ASSIGN(void* whole, allocator.Allocate(kMiB));
  allocator.Free(whole, kMiB);
}

TEST(CachingAllocatorTest, ThreadsNeverGetTheSameBlock) {
  CachingAllocator allocator(std::nullopt, 4096);
  const auto work = [&](char mark) {
    for (size_t step = 0; step < 5000; ++step) {
      const size_t bytes = 100 + (step % 7 * 200);
      ASSERT_OK_AND_ASSIGN(void* block, allocator.Allocate(bytes));
      std::memset(block, mark, bytes);
      if (step % 16 == 0) std::this_thread::yield();
      EXPECT_EQ(static_cast<char*>(block)[bytes - 1], mark);
      allocator.Free(block, bytes);
    }
  };
  const std::jthread first(work, 'a');
  const std::jthread second(work, 'b');
  work('c');
}

}  // namespace
}  // namespace pardev::internal
