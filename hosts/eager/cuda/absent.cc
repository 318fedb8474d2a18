// This folder in a build without CUDA.

#include <cstddef>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpu/device.h"
#include "hosts/eager/builtin_kernels.h"
#include "hosts/eager/cuda/gpu_support.h"
#include "hosts/eager/op_registry.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/device.h"

namespace pardev {

int GpuCount() { return 0; }

absl::Status OrderStreamAfterDevice(void* /*stream*/, Device& /*gpu*/) {
  return internal::cuda::CheckDevice(0);
}

absl::Status OrderDeviceAfterStream(Device& /*gpu*/, void* /*stream*/) {
  return internal::cuda::CheckDevice(0);
}

namespace internal::gpu {

absl::StatusOr<std::shared_ptr<Device>> CreateDevice(
    int ordinal, const std::shared_ptr<const OpRegistry>& /*registry*/,
    std::optional<size_t> /*memory_limit*/,
    std::shared_ptr<LateErrors>& /*late_errors*/) {
  return cuda::CheckDevice(ordinal);
}

KernelList Kernels() { return {}; }

}  // namespace internal::gpu
}  // namespace pardev
