// Which GPUs there are. In a build without the CUDA toolkit, only this header
// and host_device.h can be used.

#ifndef PARDEV_GPU_DEVICE_H_
#define PARDEV_GPU_DEVICE_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pardev::internal::cuda {

// Zero without the toolkit, a driver or a GPU. Starts the CUDA runtime.
int DeviceCount();

// OK if gpu:`ordinal` can be used. Otherwise one line that says why not:
// UNIMPLEMENTED without the toolkit, FAILED_PRECONDITION without a driver or
// after fork(), NOT_FOUND without that GPU.
absl::Status CheckDevice(int ordinal);

// Makes `ordinal` the calling thread's current GPU for good, and keeps its
// calls from invalidating another thread's graph capture. For threads that
// pardev owns; elsewhere use a DeviceScope.
absl::Status MakeCurrent(int ordinal);

// Makes the calling thread's other stream on a GPU its current one. The other
// is made on first use. Nothing orders the two but the buffers they share.
absl::Status SwapCurrentStream(int ordinal);

// Lets kernels on GPU `from` use every Buffer of GPU `to`. Returns false if the
// hardware cannot. One-way, and may be repeated. May wait for both GPUs.
absl::StatusOr<bool> EnablePeerAccess(int from, int to);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_DEVICE_H_
