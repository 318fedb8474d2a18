// What the rest of the runtime takes from this folder, with or without CUDA.

#ifndef PARDEV_HOSTS_EAGER_CUDA_GPU_SUPPORT_H_
#define PARDEV_HOSTS_EAGER_CUDA_GPU_SUPPORT_H_

#include <cstddef>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "hosts/eager/builtin_kernels.h"
#include "hosts/eager/op_registry.h"
#include "pardev/parallel_device/device.h"

namespace pardev::internal::gpu {

class LateErrors;

// Makes "GPU:`ordinal`", or says in one line why there is none. The GPUs of a
// context share `late_errors`, which the first of them sets.
absl::StatusOr<std::shared_ptr<Device>> CreateDevice(
    int ordinal, const std::shared_ptr<const OpRegistry>& registry,
    std::optional<size_t> memory_limit,
    std::shared_ptr<LateErrors>& late_errors);

// Does not start CUDA.
KernelList Kernels();

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_GPU_SUPPORT_H_
