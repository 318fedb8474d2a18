#include "pardev/hosts/eager/dlpack.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/dlpack/abi.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "hosts/eager/dlpack/gpu_access.h"
#include "hosts/eager/eager_device.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

using internal::DenseTensor;
using internal::HostBytes;
namespace dlpack = internal::dlpack;

template <typename Managed>
absl::StatusOr<Tensor> Import(Managed* source, Device& device, void* stream) {
  return internal::CatchExceptions([&]() -> absl::StatusOr<Tensor> {
    const std::shared_ptr<void> owned_by_caller;
    std::shared_ptr<Managed> owned(source, dlpack::Release<Managed>);
    PARDEV_ASSIGN_OR_RETURN(const dlpack::ForeignArray array,
                            dlpack::ForeignArray::Adopt(
                                std::move(owned), {owned_by_caller, stream}));
    return array.ToTensor(device);
  });
}

// What an exported struct points to.
class Export {
 public:
  Export() = default;
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  // The consumer's stream may still have work on the memory, which is reused
  // only after the work of the streams that have asked for its data(). That
  // stream may have been destroyed, unless it is the default one.
  ~Export() {
    if (!stream_) return;
    const absl::Status ordered =
        *stream_ == nullptr
            ? OrderDeviceAfterStream(*tensor_->device(), nullptr)
            : dlpack::OrderAfterAllStreams(array_.location.ordinal);
    tensor_->data();
    if (!ordered.ok()) internal::Abandon(std::move(tensor_));
  }

  absl::Status Hold(const Tensor& tensor, const DLPackOptions& options,
                    bool can_say_read_only) {
    PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
    PARDEV_RETURN_IF_ERROR(internal::CheckIsValue(tensor));
    const DenseTensor* const dense = DenseTensor::From(tensor);
    const bool on_host = tensor->device()->traits().host_memory;
    if (dense == nullptr || (options.to_host && !on_host)) {
      return HoldHostCopy(*tensor);
    }
    if (options.copy || (dense->read_only() && !can_say_read_only)) {
      PARDEV_ASSIGN_OR_RETURN(tensor_, dense->eager_device().Clone(tensor));
      flags_ = dlpack::kCopiedFlag;
    } else {
      tensor_ = tensor;
      flags_ = dense->read_only() ? dlpack::kReadOnlyFlag : 0;
    }
    const DenseTensor& held = DenseTensor::Of(tensor_);
    PARDEV_RETURN_IF_ERROR(held.OrderRead());
    Describe(held.dense_spec(), held.memory().data);
    if (const std::optional<int> gpu = held.device()->traits().cuda_device) {
      array_.location = {dlpack::Memory::kCuda, *gpu};
      PARDEV_RETURN_IF_ERROR(dlpack::AwaitAbortableWork(*gpu));
      PARDEV_RETURN_IF_ERROR(held.OrderRead());  // Fails if it was aborted.
      PARDEV_RETURN_IF_ERROR(
          OrderStreamAfterDevice(options.stream, *held.device()));
      stream_ = options.stream;
    }
    return absl::OkStatus();
  }

  const dlpack::Array& array() const { return array_; }
  uint64_t flags() const { return flags_; }

 private:
  absl::Status HoldHostCopy(const TensorHandle& tensor) {
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, tensor.spec());
    PARDEV_ASSIGN_OR_RETURN(const size_t bytes, spec.ByteSize());
    size_t room = bytes + DenseTensor::kAlignment;
    PARDEV_ASSIGN_OR_RETURN(
        host_copy_,
        HostBytes::Allocate({DType::kUint8, {static_cast<int64_t>(room)}}));
    void* data = host_copy_.bytes().data();
    std::align(DenseTensor::kAlignment, bytes, data, room);
    flags_ = dlpack::kCopiedFlag;
    Describe(spec, data);
    return tensor.CopyToHost({static_cast<std::byte*>(data), bytes});
  }

  void Describe(const TensorSpec& spec, void* data) {
    shape_ = spec.shape;
    strides_.resize(shape_.size());
    int64_t count = 1;
    for (size_t i = shape_.size(); i-- > 0; count *= shape_[i]) {
      strides_[i] = count;
    }
    array_ = {.data = count == 0 ? nullptr : data,
              .rank = static_cast<int32_t>(shape_.size()),
              .element = dlpack::ElementOf(spec.dtype),
              .shape = shape_.data(),
              .strides = strides_.data()};
  }

  Tensor tensor_;
  HostBytes host_copy_;
  std::optional<void*> stream_;
  Shape shape_;
  Shape strides_;
  dlpack::Array array_;
  uint64_t flags_ = 0;
};

template <typename Managed, typename Public>
absl::StatusOr<Public*> ExportAs(const Tensor& tensor,
                                 const DLPackOptions& options) {
  constexpr bool kVersioned = std::is_same_v<Managed, dlpack::Versioned>;
  struct Block {
    Managed managed;
    Export contents;
  };
  return internal::CatchExceptions([&]() -> absl::StatusOr<Public*> {
    auto block = std::make_unique<Block>();
    PARDEV_RETURN_IF_ERROR(block->contents.Hold(tensor, options, kVersioned));
    Managed& managed = block->managed;
    managed.array = block->contents.array();
    if constexpr (kVersioned) managed.flags = block->contents.flags();
    managed.deleter = [](Managed* self) {
      delete static_cast<Block*>(self->context);
    };
    managed.context = block.release();
    return reinterpret_cast<Public*>(&managed);
  });
}

}  // namespace

absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* source,
                                  Device& device, void* stream) {
  return Import(reinterpret_cast<dlpack::Versioned*>(source), device, stream);
}

absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* source, Device& device,
                                  void* stream) {
  return Import(reinterpret_cast<dlpack::Legacy*>(source), device, stream);
}

absl::StatusOr<DLManagedTensorVersioned*> ToDLPack(
    const Tensor& tensor, const DLPackOptions& options) {
  return ExportAs<dlpack::Versioned, DLManagedTensorVersioned>(tensor, options);
}

absl::StatusOr<DLManagedTensor*> ToLegacyDLPack(const Tensor& tensor,
                                                const DLPackOptions& options) {
  return ExportAs<dlpack::Legacy, DLManagedTensor>(tensor, options);
}

}  // namespace pardev
