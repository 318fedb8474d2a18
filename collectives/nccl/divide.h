#ifndef PARDEV_COLLECTIVES_NCCL_DIVIDE_H_
#define PARDEV_COLLECTIVES_NCCL_DIVIDE_H_

#include <cstddef>

#include "absl/status/status.h"
#include "gpu/stream.h"
#include "pardev/collectives/dtype.h"

namespace pardev::internal::nccl {

// Enqueues a division, in place, of `count` values of float32 or float64.
absl::Status EnqueueDivide(cuda::Stream& stream, DType dtype, void* values,
                           size_t count, int divisor);

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_DIVIDE_H_
