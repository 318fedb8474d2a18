#include "gpu/runtime.h"

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "device_thread/fork_guard.h"
#include "gpu/driver.h"

namespace pardev::internal::cuda {
namespace {

bool IsSticky(cudaError_t error) {
  switch (static_cast<int>(error)) {
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorMpsClientTerminated:
    case cudaErrorExternalDevice:
    // Older toolkits have no name for these two.
    case 226:
    case 721:
      return true;
    default:
      return false;
  }
}

}  // namespace

absl::Status ErrorAsStatus(cudaError_t error, absl::string_view action) {
  cudaGetLastError();
  return absl::Status(
      error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                         : absl::StatusCode::kInternal,
      absl::StrCat(action, ": ", cudaGetErrorString(error), " (CUDA error ",
                   static_cast<int>(error), ")",
                   IsSticky(error) ? ". The GPU cannot be used again until the "
                                     "process restarts"
                                   : ""));
}

absl::Status CheckNotForked() {
  static const ForkGuard guard;
  if (!guard.forked()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "GPUs cannot be used in a child of fork() once the parent has used "
      "them; start the process with exec");
}

DeviceScope::DeviceScope(int ordinal) : status_(CheckNotForked()) {
  if (!status_.ok()) return;
  int current = 0;
  status_ = Check(cudaGetDevice(&current), "finding the current GPU");
  if (!status_.ok() || current == ordinal) return;
  status_ = Check(cudaSetDevice(ordinal), "selecting a GPU");
  if (status_.ok()) restore_ = current;
}

DeviceScope::~DeviceScope() {
  if (restore_ >= 0 && driver::HasContext(restore_)) cudaSetDevice(restore_);
}

}  // namespace pardev::internal::cuda
