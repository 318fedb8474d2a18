// The embedded runtime's GPUs, and how to mix its work with CUDA code of your
// own. Each thread has one stream on each GPU. A tensor's data(), and memory
// from Device::Allocate, are ordered on the calling thread's.

#ifndef PARDEV_HOSTS_EAGER_GPU_H_
#define PARDEV_HOSTS_EAGER_GPU_H_

#include "absl/status/status.h"
#include "pardev/parallel_device/device.h"

namespace pardev {

// How many devices "gpu:N" there are: 0 without a driver, or in a build without
// CUDA. Starts the CUDA runtime, which a child of fork() then cannot use.
int GpuCount();

// In these two, `stream` is a cudaStream_t on the GPU of `gpu`. They do not
// block. INVALID_ARGUMENT unless `gpu` is a context's "gpu:N".

// Makes later work on `stream` wait for the calling thread's work on `gpu`.
// Call it after data() or Allocate, before `stream` touches that memory.
absl::Status OrderStreamAfterDevice(void* stream, Device& gpu);

// Makes the calling thread's later work on `gpu` wait for what `stream` holds
// now. So does any thread's use of memory that this thread has allocated there.
// Call it before you share a tensor that `stream` fills, or drop one it reads.
absl::Status OrderDeviceAfterStream(Device& gpu, void* stream);

}  // namespace pardev

#endif  // PARDEV_HOSTS_EAGER_GPU_H_
