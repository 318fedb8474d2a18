#include <cstddef>

#include "absl/status/status.h"
#include "collectives/nccl/divide.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "gpu/stream.h"
#include "pardev/collectives/dtype.h"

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
