#ifndef PARDEV_HOSTS_EAGER_CPU_GEMM_H_
#define PARDEV_HOSTS_EAGER_CPU_GEMM_H_

#include <stop_token>

#include "absl/status/status.h"
#include "hosts/eager/op_attributes.h"

namespace pardev::internal::cpu {

// Writes the product of row-major `a` and `b` to `out`, on the calling thread.
// No size may be 0. CANCELLED soon after a stop request, and RESOURCE_EXHAUSTED
// without room for scratch; `out` then holds anything.
//
// An element depends only on its own row and column, so a batch has the same
// bits however it is split. They are also the same on every processor that has
// fused multiply-add.
absl::Status Gemm(const MatMulSizes& sizes, const float* a, const float* b,
                  float* out, const std::stop_token& stop);

}  // namespace pardev::internal::cpu

#endif  // PARDEV_HOSTS_EAGER_CPU_GEMM_H_
