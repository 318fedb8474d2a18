#include "gpu/device.h"

#include <cuda_runtime_api.h>

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "gpu/runtime.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

std::string VersionName(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

std::string WhyNoGpus(cudaError_t error) {
  if (error != cudaErrorInsufficientDriver) return cudaGetErrorString(error);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  return absl::StrCat("the NVIDIA driver supports CUDA ", VersionName(driver),
                      ", but pardev was built with CUDA ",
                      VersionName(CUDART_VERSION));
}

absl::StatusOr<int> CountDevices() {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return count;
  cudaGetLastError();
  if (error == cudaErrorNoDevice) return 0;
  return absl::FailedPreconditionError(WhyNoGpus(error));
}

}  // namespace

int DeviceCount() { return CountDevices().value_or(0); }

absl::Status CheckDevice(int ordinal) {
  const absl::StatusOr<int> count = CountDevices();
  if (count.ok() && ordinal >= 0 && ordinal < *count) return absl::OkStatus();
  return WithContext(
      count.ok() ? absl::NotFoundError(absl::StrCat(
                       "CUDA sees ", *count, *count == 1 ? " GPU" : " GPUs"))
                 : count.status(),
      absl::StrCat("gpu:", ordinal, " is not available"));
}

absl::Status MakeCurrent(int ordinal) {
  PARDEV_RETURN_IF_ERROR(CheckDevice(ordinal));
  const std::string action = absl::StrCat("selecting gpu:", ordinal);
  PARDEV_RETURN_IF_ERROR(Check(cudaSetDevice(ordinal), action));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  return Check(cudaThreadExchangeStreamCaptureMode(&mode), action);
}

absl::StatusOr<bool> EnablePeerAccess(int from, int to) {
  PARDEV_RETURN_IF_ERROR(CheckDevice(from));
  PARDEV_RETURN_IF_ERROR(CheckDevice(to));
  if (from == to) return true;
  const std::string action =
      absl::StrCat("giving gpu:", from, " access to gpu:", to);
  const DeviceScope scope(from);
  PARDEV_RETURN_IF_ERROR(scope.status());
  int possible = 0;
  PARDEV_RETURN_IF_ERROR(
      Check(cudaDeviceCanAccessPeer(&possible, from, to), action));
  if (possible == 0) return false;
  const cudaError_t error = cudaDeviceEnablePeerAccess(to, 0);
  if (error == cudaErrorPeerAccessAlreadyEnabled ||
      error == cudaErrorTooManyPeers) {
    cudaGetLastError();
    return error == cudaErrorPeerAccessAlreadyEnabled;
  }
  PARDEV_RETURN_IF_ERROR(Check(error, action));
  return true;
}

}  // namespace pardev::internal::cuda
