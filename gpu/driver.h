// The functions of CUDA's driver that its runtime lacks. They are found at run
// time, and return the runtime's error codes.

#ifndef PARDEV_GPU_DRIVER_H_
#define PARDEV_GPU_DRIVER_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace pardev::internal::cuda::driver {

// Whether this process has a context on a GPU. Asking makes none.
bool HasContext(int ordinal);

// These three need their GPU to be the current one. `address` is in pinned
// memory.

// Enqueues a store of `value`.
cudaError_t WriteValue(cudaStream_t stream, const void* address,
                       uint64_t value);

// Makes later work on `stream` wait until `address` holds at least `value`.
cudaError_t WaitValue(cudaStream_t stream, const void* address, uint64_t value);

// Records in `event` the work that all streams of the GPU hold now.
cudaError_t RecordAllStreams(cudaEvent_t event);

}  // namespace pardev::internal::cuda::driver

#endif  // PARDEV_GPU_DRIVER_H_
