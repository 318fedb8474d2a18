#ifndef PARDEV_PARALLEL_DEVICE_TENSOR_H_
#define PARDEV_PARALLEL_DEVICE_TENSOR_H_

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev {

class Device;

// A value that lives on a device and keeps it alive. Immutable, and so safe to
// share between threads; a variable is an unchanging handle, of dtype
// kResource, to a value that ops replace.
class TensorHandle {
 public:
  TensorHandle(const TensorHandle&) = delete;
  TensorHandle& operator=(const TensorHandle&) = delete;
  virtual ~TensorHandle() = default;

  const std::shared_ptr<Device>& device() const { return device_; }
  DType dtype() const { return dtype_; }

  // For a parallel tensor, a dimension in which the components differ is -1.
  virtual absl::StatusOr<Shape> shape() const = 0;

  // The dtype and shape of the one dense value that CopyToHost would give.
  virtual absl::StatusOr<TensorSpec> spec() const;

  // Blocks until the value is ready, and copies it in row-major order.
  // INVALID_ARGUMENT unless `destination` has exactly the value's size.
  virtual absl::Status CopyToHost(absl::Span<std::byte> destination) const = 0;

  // The dense elements in the device's memory, valid while this handle lives.
  // Null if the device does not expose them, and possibly if there are none.
  virtual const void* data() const { return nullptr; }

  // The first few values, for people: "3", "[[1, 2], [3, 4]]". Blocks as
  // CopyToHost does.
  virtual std::string Summary() const;

 protected:
  TensorHandle(std::shared_ptr<Device> device, DType dtype)
      : device_(std::move(device)), dtype_(dtype) {}

 private:
  std::shared_ptr<Device> device_;
  DType dtype_;
};

using Tensor = std::shared_ptr<const TensorHandle>;
using Tensors = absl::InlinedVector<Tensor, 2>;

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_TENSOR_H_
