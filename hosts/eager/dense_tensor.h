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
namespace cuda {
class Buffer;
}  // namespace cuda

struct DeviceMemory {
  void* data = nullptr;
  // On a GPU, what orders the uses of `data`. Null in host memory.
  cuda::Buffer* buffer = nullptr;
};

// A value in an EagerDevice's memory. A small one on the host lies inside this
// object, so that it costs one allocation.
class DenseTensor final : public TensorHandle {
 public:
  static constexpr size_t kInlineBytes = 64;
  // Of host memory. TensorFlow aborts on a DLPack tensor that has less.
  static constexpr size_t kAlignment = 64;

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

  // As View, but of the `size` elements from `offset` on.
  static Tensor Slice(EagerDevice& device, const Tensor& source, size_t offset,
                      size_t size, Shape shape);

  // Whether nothing but `tensor` can reach its memory, which may then be
  // written. Earlier reads by other threads happen before this returns true.
  static bool IsUnshared(const Tensor& tensor);

  // A tensor of `device` over another library's host memory, which `lender`
  // keeps alive. `spec` must be valid. It is never unshared.
  static Tensor Borrow(EagerDevice& device, TensorSpec spec, void* data,
                       std::shared_ptr<const void> lender, bool read_only);

  // Whether the memory is borrowed, and whether its lender forbids writes.
  bool borrowed() const { return borrowed_; }
  bool read_only() const { return read_only_; }

  // For Create and View.
  DenseTensor(std::shared_ptr<Device> device, TensorSpec&& spec, size_t size);
  ~DenseTensor() override;

  EagerDevice& eager_device() const;
  const TensorSpec& dense_spec() const { return spec_; }
  size_t byte_size() const { return size_ * ElementSize(dtype()); }

  const DeviceMemory& memory() const { return memory_; }

  // On a GPU, these order what the calling thread enqueues next: a read after
  // the last write, and an update in place after every earlier use. They fail
  // if the value is known to be garbage.
  absl::Status OrderRead() const {
    return memory_.buffer == nullptr ? absl::OkStatus() : Order(false);
  }
  absl::Status OrderUpdate() const {
    return memory_.buffer == nullptr ? absl::OkStatus() : Order(true);
  }

  KernelInput AsInput() const { return {spec_, size_, memory_.data}; }
  // Only for a tensor that is new or unshared.
  KernelOutput AsOutput() const { return {spec_, size_, memory_.data}; }

  absl::StatusOr<Shape> shape() const override { return spec_.shape; }
  absl::StatusOr<TensorSpec> spec() const override { return spec_; }
  absl::Status CopyToHost(absl::Span<std::byte> destination) const override;
  const void* data() const override {
    return OrderRead().ok() ? memory_.data : nullptr;
  }

 private:
  absl::Status Order(bool update) const;

  TensorSpec spec_;
  size_t size_;
  DeviceMemory memory_;
  bool owns_device_memory_ = false;
  bool borrowed_ = false;
  bool read_only_ = false;
  // Set in a view: a lender, or a tensor that is not itself a view.
  std::shared_ptr<const void> owner_;
  // Padded, since allocating an over-aligned object is slow.
  alignas(std::max_align_t)
      std::byte inline_[kInlineBytes + kAlignment - alignof(std::max_align_t)];
};

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_DENSE_TENSOR_H_
