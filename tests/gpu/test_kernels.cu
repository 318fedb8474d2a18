#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "gpu/launch.h"
#include "pardev/collectives/float16.h"
#include "tests/gpu/test_kernels.h"

namespace pardev::internal::cuda {
namespace {

struct IndexAdder {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    values[i] += static_cast<int>(i);
  }

  int* values;
};

struct RowSummer {
  PARDEV_HOST_DEVICE int64_t Identity() const { return 0; }
  PARDEV_HOST_DEVICE int64_t Load(size_t row, size_t i) const {
    return values[row * length + i];
  }
  PARDEV_HOST_DEVICE int64_t Combine(int64_t a, int64_t b) const {
    return a + b;
  }
  PARDEV_HOST_DEVICE void Store(size_t row, int64_t sum) const {
    sums[row] = sum;
  }

  const int* values;
  size_t length;
  int64_t* sums;
};

struct HalfRounder {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    pairs[2 * i] = Float16::FromFloat(values[i]).ToFloat();
    pairs[2 * i + 1] = BFloat16::FromFloat(values[i]).ToFloat();
  }

  const float* values;
  float* pairs;
};

}  // namespace

absl::Status AddIndex(Stream& stream, int* values, size_t count) {
  return ForEach(stream, count, IndexAdder{values});
}

absl::Status SumRows(Stream& stream, const int* values, size_t rows,
                     size_t length, int64_t* sums) {
  return ReduceRows(stream, rows, length, RowSummer{values, length, sums});
}

absl::Status RoundToHalves(Stream& stream, const float* values, size_t count,
                           float* pairs) {
  return ForEach(stream, count, HalfRounder{values, pairs});
}

}  // namespace pardev::internal::cuda
