#include <cstddef>

#include "absl/status/status.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/nccl/divide.h"
#include "pardev/cuda/host_device.h"
#include "pardev/cuda/launch.h"
#include "pardev/cuda/stream.h"

namespace pardev::internal::nccl {
namespace {

template <typename T>
struct Divide {
  PARDEV_HOST_DEVICE void operator()(size_t index) const {
    values[index] /= divisor;
  }

  T* values;
  T divisor;
};

template <typename T>
absl::Status Enqueue(cuda::Stream& stream, void* values, size_t count,
                     int divisor) {
  return cuda::ForEach(
      stream, count,
      Divide<T>{static_cast<T*>(values), static_cast<T>(divisor)});
}

}  // namespace

absl::Status EnqueueDivide(cuda::Stream& stream, DType dtype, void* values,
                           size_t count, int divisor) {
  return dtype == DType::kFloat32
             ? Enqueue<float>(stream, values, count, divisor)
             : Enqueue<double>(stream, values, count, divisor);
}

}  // namespace pardev::internal::nccl
