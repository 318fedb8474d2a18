#ifndef PARDEV_TESTS_GPU_TEST_KERNELS_H_
#define PARDEV_TESTS_GPU_TEST_KERNELS_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "gpu/stream.h"

namespace pardev::internal::cuda {

// Adds its index to each value.
absl::Status AddIndex(Stream& stream, int* values, size_t count);

absl::Status SumRows(Stream& stream, const int* values, size_t rows,
                     size_t length, int64_t* sums);

// Rounds each value to float16 and to bfloat16, and widens both again.
absl::Status RoundToHalves(Stream& stream, const float* values, size_t count,
                           float* pairs);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_TESTS_GPU_TEST_KERNELS_H_
