#ifndef PARDEV_HOSTS_EAGER_DLPACK_FOREIGN_ARRAY_H_
#define PARDEV_HOSTS_EAGER_DLPACK_FOREIGN_ARRAY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/eager/dlpack/abi.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::dlpack {

// Another library's array, whose description has been checked.
class ForeignArray {
 public:
  // `stream` is the cudaStream_t that orders the producer's work on GPU memory.
  static absl::StatusOr<ForeignArray> Adopt(std::shared_ptr<Versioned> source,
                                            std::shared_ptr<void> stream);
  static absl::StatusOr<ForeignArray> Adopt(std::shared_ptr<Legacy> source,
                                            std::shared_ptr<void> stream);

  const TensorSpec& spec() const { return spec_; }
  size_t byte_size() const { return byte_size_; }
  // The CUDA device that holds it, if one does.
  std::optional<int> gpu() const { return gpu_; }
  // The first element.
  std::byte* data() const { return data_; }

  // The bytes from its lowest address to its highest.
  absl::Span<const std::byte> Extent() const;

  // Whether the elements are row-major, without gaps, and aligned.
  bool IsDense() const;

  // Whether they would be, with the dimensions in another order.
  bool IsPermuted() const;

  // In bytes, and 0 for a dimension of one. Empty if row-major.
  const Shape& strides() const { return strides_; }

  // The memory of a permuted array, as if it were row-major.
  ForeignArray InMemoryOrder() const;

  void MarkReadOnly() { read_only_ = true; }

  // As FromDLPack.
  absl::StatusOr<Tensor> ToTensor(Device& device) const;

  // INVALID_ARGUMENT unless Assign can take a tensor of `device`.
  absl::Status CheckAssignableFrom(const Device& device) const;

  // Overwrites the array with `value`, which must have its spec and must not
  // share its memory. Blocks.
  absl::Status Assign(const Tensor& value) const;

 private:
  enum class Direction : uint8_t { kGather, kScatter };

  ForeignArray() = default;

  bool IsAligned() const;
  absl::Status Describe(const Array& array);
  absl::Status DescribeStrides(const int64_t* strides);
  absl::Status CheckReachableFrom(const Device& device) const;
  absl::StatusOr<Tensor> CopyFromGpu(Device& gpu) const;
  // These two take the address of the first element, in host memory.
  absl::StatusOr<Tensor> CopyFromHost(std::byte* first, Device& device) const;
  void Transfer(std::byte* first, std::byte* dense, Direction direction) const;

  std::shared_ptr<const void> owner_;
  TensorSpec spec_;
  size_t byte_size_ = 0;
  std::byte* data_ = nullptr;
  Shape strides_;
  std::optional<int> gpu_;
  std::shared_ptr<void> stream_;
  bool read_only_ = false;
};

}  // namespace pardev::internal::dlpack

#endif  // PARDEV_HOSTS_EAGER_DLPACK_FOREIGN_ARRAY_H_
