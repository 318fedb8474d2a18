// What every call of the CUDA runtime needs: its error, and the right device.

#ifndef PARDEV_GPU_RUNTIME_H_
#define PARDEV_GPU_RUNTIME_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace pardev::internal::cuda {

// Describes a failure of `action`, and clears the thread's last CUDA error.
// RESOURCE_EXHAUSTED for lack of memory, otherwise INTERNAL. Says so if the
// error lasts until the process ends.
absl::Status ErrorAsStatus(cudaError_t error, absl::string_view action);

inline absl::Status Check(cudaError_t error, absl::string_view action) {
  return error == cudaSuccess ? absl::OkStatus() : ErrorAsStatus(error, action);
}

// The same for the result of a query, and whether the work has ended.
inline absl::StatusOr<bool> CheckDone(cudaError_t state) {
  if (state == cudaSuccess || state == cudaErrorNotReady) {
    return state == cudaSuccess;
  }
  return ErrorAsStatus(state, "running work on a GPU");
}

// Fails in a child of fork() whose parent has used CUDA. There, neither CUDA
// nor a lock of this folder may be touched.
absl::Status CheckNotForked();

// Makes a GPU the calling thread's current one while this lives. It stays so if
// the process has no context on the earlier one, since going back would make
// one, of about 500 MiB.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  // Fails in a child of fork(), too.
  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
  int restore_ = -1;
};

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_RUNTIME_H_
