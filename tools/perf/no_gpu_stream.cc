// gpu_stream.h, for a build without the CUDA toolkit.

#include <cstddef>

#include "absl/status/status.h"
#include "gpu/device.h"
#include "tools/perf/gpu_stream.h"

namespace pardev::perf {

absl::Status CopyOnGpu(int gpu, void* /*to*/, const void* /*from*/,
                       size_t /*bytes*/) {
  return internal::cuda::CheckDevice(gpu);
}

absl::Status WaitForGpu(int gpu) { return internal::cuda::CheckDevice(gpu); }

}  // namespace pardev::perf
