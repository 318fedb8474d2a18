// Products of float matrices.

#ifndef PARDEV_HOSTS_EAGER_CUDA_CUBLAS_H_
#define PARDEV_HOSTS_EAGER_CUDA_CUBLAS_H_

#include "absl/status/status.h"
#include "gpu/stream.h"
#include "hosts/eager/op_attributes.h"

namespace pardev::internal::gpu {

// Loads cuBLAS, and has it load its code on a GPU, which could later wait for a
// collective. Does nothing after its first success there.
absl::Status WarmUpCublas(int ordinal);

// Enqueues a product of row-major matrices, none of them empty, at the full
// precision of the type. `stream` is the calling thread's, on the current GPU.
absl::Status Multiply(cuda::Stream& stream, const MatMulSizes& sizes,
                      const float* a, const float* b, float* out);
absl::Status Multiply(cuda::Stream& stream, const MatMulSizes& sizes,
                      const double* a, const double* b, double* out);

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_CUBLAS_H_
