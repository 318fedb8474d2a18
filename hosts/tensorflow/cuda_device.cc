#include "hosts/tensorflow/cuda_device.h"

#include <cuda_runtime_api.h>

#include <optional>

#include "gpu/runtime.h"

namespace pardev::internal::tf {

std::optional<int> CudaDeviceOf(const void* address) {
  cudaPointerAttributes memory = {};
  if (!cuda::CheckNotForked().ok() ||
      !cuda::Check(cudaPointerGetAttributes(&memory, address),
                   "cudaPointerGetAttributes")
           .ok() ||
      (memory.type != cudaMemoryTypeDevice &&
       memory.type != cudaMemoryTypeManaged)) {
    return std::nullopt;
  }
  return memory.device;
}

}  // namespace pardev::internal::tf
