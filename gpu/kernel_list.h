// CUDA loads a kernel at its first launch, which may wait for a collective that
// is waiting for the caller. So all of pardev's are listed, and loaded early.

#ifndef PARDEV_GPU_KERNEL_LIST_H_
#define PARDEV_GPU_KERNEL_LIST_H_

#include "absl/status/status.h"

namespace pardev::internal::cuda {

// For the initializers of statics. Returns true.
bool ListKernel(const void* kernel);

// Loads on a GPU the listed kernels that it lacks. May wait for that GPU.
absl::Status LoadKernels(int ordinal);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_KERNEL_LIST_H_
