#include "hosts/eager/dense_tensor.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "hosts/eager/eager_device.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

DenseTensor::DenseTensor(std::shared_ptr<Device> device, TensorSpec&& spec,
                         size_t size)
    : TensorHandle(std::move(device), spec.dtype),
      spec_(std::move(spec)),
      size_(size) {}

DenseTensor::~DenseTensor() {
  if (owns_device_memory_) eager_device().FreeMemory(memory_, byte_size());
}

EagerDevice& DenseTensor::eager_device() const {
  return static_cast<EagerDevice&>(*device());
}

absl::StatusOr<Tensor> DenseTensor::Create(EagerDevice& device,
                                           TensorSpec&& spec) {
  if (!HasBytes(spec.dtype)) return spec.ByteSize().status();
  PARDEV_ASSIGN_OR_RETURN(const int64_t size, ElementCount(spec.shape));
  auto tensor = std::make_shared<DenseTensor>(device.shared_from_this(),
                                              std::move(spec), size);
  const size_t bytes = tensor->byte_size();
  if (bytes == 0 || (bytes <= kInlineBytes && device.traits().host_memory)) {
    void* start = tensor->inline_;
    size_t room = sizeof(tensor->inline_);
    tensor->memory_.data = std::align(kAlignment, bytes, start, room);
    return Tensor(std::move(tensor));
  }
  const absl::StatusOr<DeviceMemory> memory = device.AllocateMemory(bytes);
  if (!memory.ok()) {
    if (!absl::IsResourceExhausted(memory.status())) return memory.status();
    return WithContext(
        memory.status(),
        absl::StrCat(device.name(), " has no room for the ", bytes,
                     " bytes of ", tensor->spec_.ToString()));
  }
  tensor->memory_ = *memory;
  tensor->owns_device_memory_ = true;
  return Tensor(std::move(tensor));
}

Tensor DenseTensor::View(EagerDevice& device, const Tensor& source,
                         Shape shape) {
  return Slice(device, source, 0, Of(source).size_, std::move(shape));
}

Tensor DenseTensor::Slice(EagerDevice& device, const Tensor& source,
                          size_t offset, size_t size, Shape shape) {
  const DenseTensor& dense = Of(source);
  auto view = std::make_shared<DenseTensor>(
      device.shared_from_this(), TensorSpec{dense.dtype(), std::move(shape)},
      size);
  view->memory_ = dense.memory_;
  // The end of a GPU's memory is no address in it.
  if (size > 0) {
    view->memory_.data = static_cast<std::byte*>(dense.memory_.data) +
                         (offset * ElementSize(dense.dtype()));
  }
  view->borrowed_ = dense.borrowed_;
  view->read_only_ = dense.read_only_;
  view->owner_ = dense.owner_ != nullptr ? dense.owner_ : source;
  return view;
}

Tensor DenseTensor::Borrow(EagerDevice& device, TensorSpec spec, void* data,
                           std::shared_ptr<const void> lender, bool read_only) {
  const int64_t size = *ElementCount(spec.shape);
  auto view = std::make_shared<DenseTensor>(device.shared_from_this(),
                                            std::move(spec), size);
  view->memory_.data = data;
  view->borrowed_ = true;
  view->read_only_ = read_only;
  view->owner_ = std::move(lender);
  return view;
}

bool DenseTensor::IsUnshared(const Tensor& tensor) {
  if (tensor.use_count() != 1 || Of(tensor).owner_ != nullptr) return false;
  // use_count() is a relaxed load. Dropping a copy acquires the count, and so
  // orders this thread after all that held the tensor before.
  Tensor(tensor).reset();
  return true;
}

absl::Status DenseTensor::CopyToHost(absl::Span<std::byte> destination) const {
  if (destination.size() != byte_size()) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec_.ToString(), " has ", byte_size(),
                     " bytes, but the destination has ", destination.size()));
  }
  if (destination.empty()) return absl::OkStatus();
  return eager_device().Download(destination.data(), *this);
}

absl::Status DenseTensor::Order(bool update) const {
  return eager_device().Order(*memory_.buffer, update);
}

}  // namespace pardev::internal
