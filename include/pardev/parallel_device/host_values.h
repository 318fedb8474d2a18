// Typed copies between C++ values and tensors. All of them block.

#ifndef PARDEV_PARALLEL_DEVICE_HOST_VALUES_H_
#define PARDEV_PARALLEL_DEVICE_HOST_VALUES_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace internal {

// The element count of `tensor`, which must be of `dtype`.
absl::StatusOr<size_t> CountToRead(const Tensor& tensor, DType dtype);

// Copies the one element of `tensor`, which must be of `dtype`.
absl::Status ReadScalar(const Tensor& tensor, DType dtype, void* value);

}  // namespace internal

// MakeTensor<float>(device, {1, 2, 3, 4}, {2, 2}).
template <typename T>
absl::StatusOr<Tensor> MakeTensor(Device& device, absl::Span<const T> values,
                                  Shape shape) {
  return device.CopyFromHost({DTypeOf<T>(), std::move(shape)},
                             {reinterpret_cast<const std::byte*>(values.data()),
                              values.size() * sizeof(T)});
}

// A tensor of one dimension.
template <typename T>
absl::StatusOr<Tensor> MakeTensor(Device& device, absl::Span<const T> values) {
  return MakeTensor<T>(device, values, {static_cast<int64_t>(values.size())});
}

template <typename T>
absl::StatusOr<Tensor> MakeScalar(Device& device, T value) {
  return device.CopyFromHost(
      {DTypeOf<T>()}, {reinterpret_cast<const std::byte*>(&value), sizeof(T)});
}

// The elements in row-major order. INVALID_ARGUMENT unless they are of type T.
template <typename T>
absl::StatusOr<std::vector<T>> ToVector(const Tensor& tensor) {
  PARDEV_ASSIGN_OR_RETURN(const size_t count,
                          internal::CountToRead(tensor, DTypeOf<T>()));
  const auto read = [&](T* values) {
    return tensor->CopyToHost(
        {reinterpret_cast<std::byte*>(values), count * sizeof(T)});
  };
  if constexpr (DTypeOf<T>() == DType::kBool) {
    absl::FixedArray<bool> values(count);  // std::vector<bool> packs bits.
    PARDEV_RETURN_IF_ERROR(read(values.data()));
    return std::vector<bool>(values.begin(), values.end());
  } else {
    std::vector<T> values(count);
    PARDEV_RETURN_IF_ERROR(read(values.data()));
    return values;
  }
}

// INVALID_ARGUMENT unless `tensor` has one element, of type T.
template <typename T>
absl::StatusOr<T> ToScalar(const Tensor& tensor) {
  T value{};
  PARDEV_RETURN_IF_ERROR(internal::ReadScalar(tensor, DTypeOf<T>(), &value));
  return value;
}

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_HOST_VALUES_H_
