#ifndef PARDEV_PARALLEL_DEVICE_HOST_BYTES_H_
#define PARDEV_PARALLEL_DEVICE_HOST_BYTES_H_

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// A dense value in host memory that this object owns.
class HostBytes {
 public:
  // Uninitialized. RESOURCE_EXHAUSTED if there is no room.
  static absl::StatusOr<HostBytes> Allocate(TensorSpec spec);
  static absl::StatusOr<HostBytes> CopyOf(const TensorHandle& tensor);

  const TensorSpec& spec() const { return spec_; }
  absl::Span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  TensorSpec spec_;
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

// INVALID_ARGUMENT if `tensor` is null.
absl::Status CheckNotNull(const Tensor& tensor);

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_HOST_BYTES_H_
