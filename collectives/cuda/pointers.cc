#include "collectives/cuda/pointers.h"

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "gpu/buffer.h"
#include "gpu/runtime.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

absl::Status CheckIsOnGpu(absl::string_view role, const void* pointer,
                          int gpu) {
  if (pointer == nullptr || IsPooled(gpu, pointer)) return absl::OkStatus();
  // Or else the check would start a context on GPU 0.
  const DeviceScope scope(gpu);
  PARDEV_RETURN_IF_ERROR(scope.status());
  cudaPointerAttributes memory = {};
  PARDEV_RETURN_IF_ERROR(Check(cudaPointerGetAttributes(&memory, pointer),
                               "cudaPointerGetAttributes"));
  if (memory.type == cudaMemoryTypeManaged ||
      (memory.type == cudaMemoryTypeDevice && memory.device == gpu)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the ", role, " is not in the memory of gpu:", gpu, "; copy it there"));
}

}  // namespace

absl::Status CheckPointers(const void* input, const void* output, int gpu) {
  PARDEV_RETURN_IF_ERROR(CheckIsOnGpu("input", input, gpu));
  return CheckIsOnGpu("output", output, gpu);
}

}  // namespace pardev::internal::cuda
