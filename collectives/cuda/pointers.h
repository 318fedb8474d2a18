#ifndef PARDEV_COLLECTIVES_CUDA_POINTERS_H_
#define PARDEV_COLLECTIVES_CUDA_POINTERS_H_

#include "absl/status/status.h"

namespace pardev::internal::cuda {

// INVALID_ARGUMENT unless each pointer is null or in the memory of `gpu`. A
// kernel that met a stray pointer would break the GPU for the whole process.
absl::Status CheckPointers(const void* input, const void* output, int gpu);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_COLLECTIVES_CUDA_POINTERS_H_
