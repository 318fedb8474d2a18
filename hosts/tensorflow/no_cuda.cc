// cuda_device.h, for a build without the CUDA toolkit.

#include <optional>

#include "hosts/tensorflow/cuda_device.h"

namespace pardev::internal::tf {

std::optional<int> CudaDeviceOf(const void* /*address*/) {
  return std::nullopt;
}

}  // namespace pardev::internal::tf
