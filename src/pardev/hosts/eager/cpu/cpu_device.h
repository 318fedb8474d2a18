#ifndef PARDEV_HOSTS_EAGER_CPU_CPU_DEVICE_H_
#define PARDEV_HOSTS_EAGER_CPU_CPU_DEVICE_H_

#include <cstddef>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/hosts/eager/cpu/allocator.h"
#include "pardev/hosts/eager/eager_device.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/op_registry.h"

namespace pardev::internal {

// Holds tensors in host memory, and runs each op on the calling thread.
class CpuDevice final : public EagerDevice {
 public:
  CpuDevice(std::string name, std::weak_ptr<const OpRegistry> registry,
            std::optional<size_t> memory_limit, size_t cache_limit)
      : EagerDevice(std::move(name), DeviceType::kCpu,
                    {.host_memory = true, .runs_on_any_thread = true},
                    std::move(registry)),
        allocator_(memory_limit, cache_limit) {}

  absl::StatusOr<void*> AllocateMemory(size_t bytes) override {
    return allocator_.Allocate(bytes);
  }

  void FreeMemory(void* memory, size_t bytes) override {
    allocator_.Free(memory, bytes);
  }

  absl::Status CopyMemory(void* to, const void* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

 private:
  CachingAllocator allocator_;
};

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_CPU_CPU_DEVICE_H_
