#ifndef PARDEV_HOSTS_EAGER_DENSE_TENSOR_H_
#define PARDEV_HOSTS_EAGER_DENSE_TENSOR_H_

#include <cstddef>
#include <memory>
#include <typeinfo>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

class EagerDevice;

// A value in an EagerDevice's memory. A small one on the host lies inside this
// object, so that it costs one allocation.
class DenseTensor final : public TensorHandle {
 public:
  static constexpr size_t kInlineBytes = 64;

  // Null unless `tensor`, which is not null, is one.
  static const DenseTensor* From(const Tensor& tensor) {
    const TensorHandle& handle = *tensor;
    return typeid(handle) == typeid(DenseTensor) ? &Of(tensor) : nullptr;
  }

  // For a tensor that is known to be one.
  static const DenseTensor& Of(const Tensor& tensor) {
    return static_cast<const DenseTensor&>(*tensor);
  }

  // Uninitialized. RESOURCE_EXHAUSTED if there is no room.
  static absl::StatusOr<Tensor> Create(EagerDevice& device, TensorSpec&& spec);

  // A tensor of `device` over the memory of `source`, a DenseTensor with as
  // many elements as `shape`.
  static Tensor View(EagerDevice& device, const Tensor& source, Shape shape);

  // Whether nothing but `tensor` can reach its memory, which may then be
  // written. Earlier reads by other threads happen before this returns true.
  static bool IsUnshared(const Tensor& tensor);

  // For Create and View.
  DenseTensor(std::shared_ptr<Device> device, TensorSpec&& spec, size_t size);
  ~DenseTensor() override;

  EagerDevice& eager_device() const;
  const TensorSpec& dense_spec() const { return spec_; }
  size_t byte_size() const { return size_ * ElementSize(dtype()); }

  KernelInput AsInput() const { return {spec_, size_, data_}; }
  // Only for a tensor that is new or unshared.
  KernelOutput AsOutput() const { return {spec_, size_, data_}; }

  absl::StatusOr<Shape> shape() const override { return spec_.shape; }
  absl::StatusOr<TensorSpec> spec() const override { return spec_; }
  absl::Status CopyToHost(absl::Span<std::byte> destination) const override;
  const void* data() const override { return data_; }

 private:
  TensorSpec spec_;
  size_t size_;
  void* data_ = nullptr;
  bool owns_device_memory_ = false;
  Tensor owner_;  // Set in a view, and never itself a view.
  alignas(std::max_align_t) std::byte inline_[kInlineBytes];
};

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_DENSE_TENSOR_H_
