// The double's memory. Each allocation has its own pages and ends at a guard
// page. Its addresses are never used again, so a stale pointer is recognized.

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <string>

#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/machine.h"

namespace pardev::gpu_double {
namespace {

constexpr int kPinnedHost = -1;
constexpr size_t kAlignment = 256;
// New memory starts as this many bytes of NaN, not as zeros.
constexpr size_t kPoisonedBytes = size_t{4} << 20;

struct Allocation {
  size_t size;
  int gpu;
  char* pages;
  size_t pages_size;
  bool freed = false;
};

std::map<const char*, Allocation>& Allocations() {
  static auto* const allocations = new std::map<const char*, Allocation>;
  return *allocations;
}

// Negative where there are no protection keys.
int DeviceKey() {
  static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return key;
}

size_t RoundUp(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

// The allocation that holds the whole range.
const Allocation* Find(const void* address, size_t bytes) {
  const auto* first = static_cast<const char*>(address);
  auto next = Allocations().upper_bound(first);
  if (next == Allocations().begin()) return nullptr;
  const auto& [start, allocation] = *--next;
  const auto offset = static_cast<size_t>(first - start);
  return offset < allocation.size && bytes <= allocation.size - offset
             ? &allocation
             : nullptr;
}

// Why a kernel on `gpu` could not use the memory, or null. Copies reach all.
const char* Obstacle(const Machine& machine, const Allocation* allocation,
                     int gpu, bool is_copy = false) {
  if (allocation == nullptr) return "pageable memory, or past an allocation";
  if (allocation->freed) return "freed memory";
  const int owner = allocation->gpu;
  if (is_copy || owner == gpu || owner == kPinnedHost) return nullptr;
  return machine.settings.peer_access_possible &&
                 machine.peer_enabled[gpu][owner]
             ? nullptr
             : "memory of another GPU, without peer access";
}

cudaError_t Allocate(Call& call, void** result, size_t size, int gpu) {
  if (const cudaError_t error = call.StickyError(CurrentGpu())) return error;
  if (const cudaError_t error = call.CheckCapture()) return error;
  *result = nullptr;
  if (size == 0) return cudaSuccess;
  size_t used = 0;
  for (const auto& [start, allocation] : Allocations()) {
    if (allocation.gpu == gpu && !allocation.freed) used += allocation.size;
  }
  const size_t capacity = call.machine.settings.memory_size;
  if (gpu != kPinnedHost && (size > capacity || used + size > capacity)) {
    return cudaErrorMemoryAllocation;
  }
  const auto page = static_cast<size_t>(getpagesize());
  const size_t pages_size = RoundUp(size, page);
  void* mapped = mmap(nullptr, pages_size + page, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED ||
      mprotect(mapped, pages_size, PROT_READ | PROT_WRITE) != 0) {
    return cudaErrorMemoryAllocation;
  }
  auto* pages = static_cast<char*>(mapped);
  char* start = pages + pages_size - RoundUp(size, kAlignment);
  if (gpu != kPinnedHost) {
    std::memset(start, 0xFF, std::min(size, kPoisonedBytes));
    if (DeviceKey() >= 0) {
      pkey_mprotect(pages, pages_size, PROT_READ | PROT_WRITE, DeviceKey());
    }
  }
  Allocations()[start] = {size, gpu, pages, pages_size};
  *result = start;
  return cudaSuccess;
}

cudaError_t Free(Call& call, void* address, bool pinned) {
  if (address == nullptr) return cudaSuccess;
  const auto found = Allocations().find(static_cast<char*>(address));
  if (found == Allocations().end() || found->second.freed ||
      (found->second.gpu == kPinnedHost) != pinned) {
    return call.Refuse("not a live allocation of this kind");
  }
  Allocation& allocation = found->second;
  allocation.freed = true;
  call.Synchronize(call.machine.Ends(-1));
  if (call.machine.pending_collectives == 0) {
    madvise(allocation.pages, allocation.pages_size, MADV_DONTNEED);
    mprotect(allocation.pages, allocation.pages_size, PROT_NONE);
  }
  return call.StickyError(CurrentGpu());
}

void CheckMayAllocate(const char* function) {
  auto* const check = Call(function).machine.allocation_check;
  if (check != nullptr) check(function);
}

}  // namespace

bool IsPinned(const void* address, size_t bytes) {
  const Allocation* const allocation = Find(address, bytes);
  return allocation != nullptr && !allocation->freed &&
         allocation->gpu == kPinnedHost;
}

void AllowDeviceMemory() {
  if (DeviceKey() >= 0) pkey_set(DeviceKey(), 0);
}

bool GuardsDeviceMemory() { return DeviceKey() >= 0; }

void CheckKernelArgument(Call& call, const void* argument, size_t size) {
  for (size_t i = 0; i + sizeof(void*) <= size; i += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(static_cast<void*>(&word),
                static_cast<const char*>(argument) + i, sizeof(word));
    const Allocation* allocation = Find(word, 1);
    if (allocation == nullptr) continue;  // It may be no pointer at all.
    const char* obstacle = Obstacle(call.machine, allocation, CurrentGpu());
    if (obstacle != nullptr) call.Refuse(obstacle);
  }
}

bool CheckDeviceMemory(const void* address, size_t bytes, int gpu,
                       const std::string& user) {
  if (bytes == 0) return true;
  if (gpu < 0) return false;
  Call call(user.c_str());
  const char* obstacle = Obstacle(call.machine, Find(address, bytes), gpu);
  if (obstacle != nullptr) call.Refuse(obstacle);
  return obstacle == nullptr;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** result, size_t size) {
  CheckMayAllocate(__func__);
  return Call(__func__).Run(
      [&](Call& call) { return Allocate(call, result, size, CurrentGpu()); });
}

cudaError_t cudaHostAlloc(void** result, size_t size, unsigned /*flags*/) {
  CheckMayAllocate(__func__);
  return Call(__func__).Run(
      [&](Call& call) { return Allocate(call, result, size, kPinnedHost); });
}

cudaError_t cudaFree(void* address) {
  return Call(__func__).Run(
      [&](Call& call) { return Free(call, address, /*pinned=*/false); });
}

cudaError_t cudaFreeHost(void* address) {
  return Call(__func__).Run(
      [&](Call& call) { return Free(call, address, /*pinned=*/true); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes,
                                     const void* address) {
  return Call(__func__).Run([&](Call& /*call*/) {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    const Allocation* allocation = Find(address, 1);
    if (allocation == nullptr || allocation->freed) return cudaSuccess;
    const bool pinned = allocation->gpu == kPinnedHost;
    attributes->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = pinned ? 0 : allocation->gpu;
    attributes->devicePointer = const_cast<void*>(address);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return cudaErrorInvalidResourceHandle;
    if (bytes == 0) return cudaSuccess;
    for (const void* address : {static_cast<const void*>(to), from}) {
      const char* obstacle = Obstacle(call.machine, Find(address, bytes),
                                      queue->gpu, /*is_copy=*/true);
      if (obstacle != nullptr) return call.Refuse(obstacle);
    }
    const auto [low, high] = std::minmax(
        {static_cast<const char*>(to), static_cast<const char*>(from)});
    if (high < low + bytes) return call.Refuse("the ranges overlap");
    return call.Add(*queue, {.work = [=] { std::memcpy(to, from, bytes); }});
  });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes,
                            cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return cudaErrorInvalidResourceHandle;
    if (bytes == 0) return cudaSuccess;
    const char* obstacle =
        Obstacle(call.machine, Find(address, bytes), queue->gpu);
    if (obstacle != nullptr) return call.Refuse(obstacle);
    return call.Add(*queue,
                    {.work = [=] { std::memset(address, value, bytes); }});
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace pardev::gpu_double
