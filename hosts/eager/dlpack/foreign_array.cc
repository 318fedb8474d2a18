#include "hosts/eager/dlpack/foreign_array.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/dlpack/abi.h"
#include "hosts/eager/dlpack/gpu_access.h"
#include "hosts/eager/eager_device.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::dlpack {
namespace {

absl::StatusOr<DType> DTypeOfElement(Element element) {
  for (const DType dtype : kTypesWithBytes) {
    if (ElementOf(dtype) == element) return dtype;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the array's element type (DLPack code ", static_cast<int>(element.kind),
      ", bits ", +element.bits, ", lanes ", element.lanes,
      ") is not supported; convert it to bool, an integer of 8 to 64 bits, "
      "a float of 8 to 64 bits, complex64 or complex128"));
}

absl::Status NullError() {
  return absl::InvalidArgumentError("the DLPack tensor is null");
}

// Kernels may read only 0 and 1 as bool.
bool AreCanonicalBools(const std::byte* data, size_t count) {
  std::byte bits{0};
  for (size_t i = 0; i < count; ++i) bits |= data[i];
  return bits <= std::byte{1};
}

// Copies `count` blocks of `bytes` each, which lie the given steps apart.
void CopyBlocks(std::byte* to, int64_t to_step, const std::byte* from,
                int64_t from_step, int64_t count, size_t bytes) {
  const auto copy = [&](auto size) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + (i * to_step), from + (i * from_step), size);
    }
  };
  switch (bytes) {  // A constant size makes memcpy one instruction.
    case 1:
      return copy(std::integral_constant<size_t, 1>());
    case 2:
      return copy(std::integral_constant<size_t, 2>());
    case 4:
      return copy(std::integral_constant<size_t, 4>());
    case 8:
      return copy(std::integral_constant<size_t, 8>());
    default:
      return copy(bytes);
  }
}

}  // namespace

absl::StatusOr<ForeignArray> ForeignArray::Adopt(
    std::shared_ptr<Versioned> source, std::shared_ptr<void> stream) {
  if (source == nullptr) return NullError();
  if (source->major != kMajorVersion) {
    return absl::UnimplementedError(
        absl::StrCat("the tensor is of DLPack ", source->major, ".",
                     source->minor, "; export it as version 1"));
  }
  ForeignArray result;
  PARDEV_RETURN_IF_ERROR(result.Describe(source->array));
  result.read_only_ = (source->flags & kReadOnlyFlag) != 0;
  result.owner_ = std::move(source);
  result.stream_ = std::move(stream);
  return result;
}

absl::StatusOr<ForeignArray> ForeignArray::Adopt(std::shared_ptr<Legacy> source,
                                                 std::shared_ptr<void> stream) {
  if (source == nullptr) return NullError();
  ForeignArray result;
  PARDEV_RETURN_IF_ERROR(result.Describe(source->array));
  result.owner_ = std::move(source);
  result.stream_ = std::move(stream);
  return result;
}

absl::Status ForeignArray::Describe(const Array& array) {
  const Memory memory = array.location.memory;
  if (memory == Memory::kCuda || memory == Memory::kCudaManaged) {
    gpu_ = array.location.ordinal;
  } else if (memory != Memory::kHost && memory != Memory::kPinnedHost) {
    return absl::UnimplementedError(absl::StrCat(
        "the array is on a device of DLPack type ", static_cast<int>(memory),
        "; copy it to the host or to a CUDA device"));
  }
  PARDEV_ASSIGN_OR_RETURN(spec_.dtype, DTypeOfElement(array.element));
  if (array.rank < 0 || array.rank > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("the array has ", array.rank,
                     " dimensions; the limit is 0 to ", kMaxRank));
  }
  if (array.rank > 0 && array.shape == nullptr) {
    return absl::InvalidArgumentError("the array's shape is null");
  }
  spec_.shape.assign(array.shape, array.shape + array.rank);
  PARDEV_ASSIGN_OR_RETURN(byte_size_, spec_.ByteSize());
  if (byte_size_ == 0) return absl::OkStatus();
  if (array.data == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the data of the array ", spec_.ToString(), " is null"));
  }
  data_ = static_cast<std::byte*>(array.data) + array.byte_offset;
  return array.strides == nullptr ? absl::OkStatus()
                                  : DescribeStrides(array.strides);
}

absl::Status ForeignArray::DescribeStrides(const int64_t* strides) {
  const Shape& shape = spec_.shape;
  bool row_major = true;
  int64_t expected = 1;
  for (size_t i = shape.size(); i-- > 0; expected *= shape[i]) {
    row_major = row_major && (shape[i] == 1 || strides[i] == expected);
  }
  if (row_major) return absl::OkStatus();
  strides_.resize(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    const int64_t limit = kMaxElements / (shape[i] - 1);
    if (strides[i] > limit || strides[i] < -limit) {
      return absl::InvalidArgumentError(
          absl::StrCat("the stride ", strides[i], " of the array ",
                       spec_.ToString(), " reaches past any memory"));
    }
    strides_[i] = strides[i] * static_cast<int64_t>(ElementSize(spec_.dtype));
  }
  return absl::OkStatus();
}

absl::Span<const std::byte> ForeignArray::Extent() const {
  const std::byte* lowest = data_;
  size_t size = strides_.empty() ? byte_size_ : ElementSize(spec_.dtype);
  for (size_t i = 0; i < strides_.size(); ++i) {
    const int64_t reach = strides_[i] * (spec_.shape[i] - 1);
    lowest += std::min<int64_t>(reach, 0);
    size += std::max(reach, -reach);
  }
  return {lowest, size};
}

bool ForeignArray::IsAligned() const {
  return (reinterpret_cast<uintptr_t>(data_) &
          (ElementSize(spec_.dtype) - 1)) == 0;
}

bool ForeignArray::IsDense() const { return strides_.empty() && IsAligned(); }

bool ForeignArray::IsPermuted() const {
  if (strides_.empty() || !IsAligned()) return false;
  // Each dimension must step over all of those inside it.
  auto inner = static_cast<int64_t>(ElementSize(spec_.dtype));
  while (std::cmp_less(inner, byte_size_)) {
    const auto next = std::ranges::find(strides_, inner);
    if (next == strides_.end()) return false;
    inner *= spec_.shape[next - strides_.begin()];
  }
  return true;
}

ForeignArray ForeignArray::InMemoryOrder() const {
  ForeignArray result = *this;
  result.strides_.clear();
  return result;
}

absl::Status ForeignArray::CheckReachableFrom(const Device& device) const {
  if (!gpu_ || device.traits().cuda_device == gpu_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the array is in the memory of GPU ", *gpu_, ", which ",
                   device.name(), " does not use; move it there first"));
}

absl::StatusOr<Tensor> ForeignArray::ToTensor(Device& device) const {
  if (byte_size_ == 0) return device.CopyFromHost(spec_, {});
  if (gpu_) return CopyFromGpu(device);
  auto* const eager = dynamic_cast<EagerDevice*>(&device);
  if (eager != nullptr && device.traits().host_memory && IsDense() &&
      (spec_.dtype != DType::kBool || AreCanonicalBools(data_, byte_size_))) {
    return DenseTensor::Borrow(*eager, spec_, data_, owner_, read_only_);
  }
  return CopyFromHost(data_, device);
}

absl::StatusOr<Tensor> ForeignArray::CopyFromHost(std::byte* first,
                                                  Device& device) const {
  if (strides_.empty()) return device.CopyFromHost(spec_, {first, byte_size_});
  if (device.traits().host_memory && spec_.dtype != DType::kBool) {
    PARDEV_ASSIGN_OR_RETURN(Allocation result, device.Allocate(spec_));
    Transfer(first, static_cast<std::byte*>(result.data), Direction::kGather);
    return std::move(result.tensor);
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes dense, HostBytes::Allocate(spec_));
  Transfer(first, dense.bytes().data(), Direction::kGather);
  return device.CopyFromHost(spec_, dense.bytes());
}

absl::StatusOr<Tensor> ForeignArray::CopyFromGpu(Device& gpu) const {
  PARDEV_RETURN_IF_ERROR(CheckReachableFrom(gpu));
  const absl::Span<const std::byte> extent = Extent();
  const auto span = static_cast<int64_t>(extent.size());
  const bool ready = strides_.empty() && spec_.dtype != DType::kBool;
  PARDEV_ASSIGN_OR_RETURN(
      Allocation copy,
      gpu.Allocate(ready ? spec_ : TensorSpec{DType::kUint8, {span}}));
  PARDEV_RETURN_IF_ERROR(OrderDeviceAfterStream(gpu, stream_.get()));
  PARDEV_RETURN_IF_ERROR(CopyOnGpu(*gpu_, copy.data, extent.data(), span));
  if (ready) return std::move(copy.tensor);
  PARDEV_ASSIGN_OR_RETURN(const HostBytes host,
                          HostBytes::CopyOf(*copy.tensor));
  return CopyFromHost(host.bytes().data() + (data_ - extent.data()), gpu);
}

absl::Status ForeignArray::CheckAssignableFrom(const Device& device) const {
  if (read_only_) return absl::InvalidArgumentError("the array is read-only");
  for (size_t i = 0; i < strides_.size(); ++i) {
    if (strides_[i] == 0 && spec_.shape[i] > 1) {
      return absl::InvalidArgumentError(
          "the array is a broadcast, whose elements share memory");
    }
  }
  if (Extent().size() < byte_size_) {
    return absl::InvalidArgumentError("the array's elements share memory");
  }
  if (gpu_ && !strides_.empty()) {
    return absl::InvalidArgumentError(
        "an array on a GPU must be contiguous to be written");
  }
  return CheckReachableFrom(device);
}

absl::Status ForeignArray::Assign(const Tensor& value) const {
  if (byte_size_ == 0) return absl::OkStatus();
  Device& device = *value->device();
  if (gpu_) {
    const void* const from = value->data();
    // The work that wrote it has failed, and a read says how.
    if (from == nullptr) return HostBytes::CopyOf(*value).status();
    PARDEV_RETURN_IF_ERROR(OrderDeviceAfterStream(device, stream_.get()));
    return CopyOnGpu(*gpu_, data_, from, byte_size_);
  }
  if (strides_.empty()) return value->CopyToHost({data_, byte_size_});
  if (device.traits().host_memory) {
    Transfer(data_, static_cast<std::byte*>(const_cast<void*>(value->data())),
             Direction::kScatter);
    return absl::OkStatus();
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes dense, HostBytes::CopyOf(*value));
  Transfer(data_, dense.bytes().data(), Direction::kScatter);
  return absl::OkStatus();
}

void ForeignArray::Transfer(std::byte* first, std::byte* dense,
                            Direction direction) const {
  const Shape& shape = spec_.shape;
  // The innermost dimensions that are dense move as one block.
  auto block = static_cast<int64_t>(ElementSize(spec_.dtype));
  size_t inner = shape.size() - 1;
  while (inner > 0 && (shape[inner] == 1 || strides_[inner] == block)) {
    block *= shape[inner--];
  }
  const int64_t count = shape[inner];
  Shape index(inner, 0);
  int64_t offset = 0;
  for (const std::byte* const end = dense + byte_size_; dense != end;
       dense += count * block) {
    if (direction == Direction::kGather) {
      CopyBlocks(dense, block, first + offset, strides_[inner], count, block);
    } else {
      CopyBlocks(first + offset, strides_[inner], dense, block, count, block);
    }
    for (size_t i = inner; i-- > 0;) {
      offset += strides_[i];
      if (++index[i] < shape[i]) break;
      offset -= strides_[i] * std::exchange(index[i], 0);
    }
  }
}

}  // namespace pardev::internal::dlpack
