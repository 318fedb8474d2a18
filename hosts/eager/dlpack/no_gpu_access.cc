// gpu_access.cc in a build without CUDA.

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpu/device.h"
#include "hosts/eager/dlpack/gpu_access.h"

namespace pardev::internal::dlpack {

absl::Status CopyOnGpu(int ordinal, void* /*to*/, const void* /*from*/,
                       size_t /*bytes*/) {
  return cuda::CheckDevice(ordinal);
}

absl::Status AwaitAbortableWork(int ordinal) {
  return cuda::CheckDevice(ordinal);
}

absl::Status OrderAfterAllStreams(int ordinal) {
  return cuda::CheckDevice(ordinal);
}

absl::StatusOr<std::shared_ptr<void>> AskProducerOn(
    int ordinal, absl::FunctionRef<void(void* stream)> /*ask*/) {
  return cuda::CheckDevice(ordinal);
}

}  // namespace pardev::internal::dlpack
