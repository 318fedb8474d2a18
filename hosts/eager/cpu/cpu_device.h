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
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "hosts/eager/op_registry.h"
#include "parallel_device/caching_allocator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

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

  absl::StatusOr<DeviceMemory> AllocateMemory(size_t bytes) override {
    PARDEV_ASSIGN_OR_RETURN(void* const data, allocator_.Allocate(bytes));
    return DeviceMemory{data};
  }

  void FreeMemory(const DeviceMemory& memory, size_t bytes) override {
    allocator_.Free(memory.data, bytes);
  }

  absl::Status Upload(const DenseTensor& to, const void* host) override {
    std::memcpy(to.memory().data, host, to.byte_size());
    return absl::OkStatus();
  }

  absl::Status Download(void* host, const DenseTensor& from) override {
    std::memcpy(host, from.memory().data, from.byte_size());
    return absl::OkStatus();
  }

  absl::Status Copy(const DenseTensor& to, const DenseTensor& from) override {
    return from.eager_device().Download(to.memory().data, from);
  }

  void EmptyCache() { allocator_.EmptyCache(); }

 private:
  CachingAllocator allocator_;
};

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_CPU_CPU_DEVICE_H_
