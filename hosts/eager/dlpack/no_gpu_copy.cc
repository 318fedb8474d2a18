// gpu_copy.cc in a build without CUDA.

#include <cstddef>

#include "absl/status/status.h"
#include "gpu/device.h"
#include "hosts/eager/dlpack/gpu_copy.h"

namespace pardev::internal::dlpack {

absl::Status CopyOnGpu(int ordinal, void* /*to*/, const void* /*from*/,
                       size_t /*bytes*/) {
  return cuda::CheckDevice(ordinal);
}

}  // namespace pardev::internal::dlpack
