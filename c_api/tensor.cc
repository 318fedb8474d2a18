// Tensors, and lists of them.

#include "pardev/parallel_device/tensor.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/hosts/eager/dlpack.h"

namespace pardev::internal::c {
namespace {

// The beginning of a DLManagedTensorVersioned, which no version changes.
struct ManagedHead {
  uint32_t version[2];
  void* context;
  void (*deleter)(DLManagedTensorVersioned*);
};

struct Spare {
  void* block = nullptr;
  bool is_freed_at_exit = false;
};
constinit thread_local Spare spare;

[[gnu::noinline]] void* NewBlock(size_t size) {
  thread_local const absl::Cleanup free_spare =
      (spare.is_freed_at_exit = true,
       [] { ::operator delete(std::exchange(spare, {}).block); });
  return ::operator new(size);
}

}  // namespace

void Room::Fill(Tensors& tensors) const {
  size_t none = 0;
  Fit(tensors.size(), count_ == nullptr ? none : *count_, "outputs");
  size_t made = 0;
  try {
    for (; made < tensors.size(); ++made) outputs_[made] = new pardev_tensor;
  } catch (...) {
    while (made > 0) delete std::exchange(outputs_[--made], nullptr);
    throw;
  }
  while (made-- > 0) outputs_[made]->tensor = std::move(tensors[made]);
}

extern "C" {

pardev_error* pardev_tensor_from_host(pardev_device* device,
                                      const pardev_spec* spec, const void* data,
                                      size_t size, pardev_tensor** tensor) {
  return Guard([&] {
    const auto bytes =
        SpanOf(static_cast<const std::byte*>(data), size, "data");
    Need(tensor, "tensor");
    *tensor = new pardev_tensor{Value(
        Need(device, "device")->device->CopyFromHost(SpecFrom(spec), bytes))};
  });
}

pardev_error* pardev_tensor_to_host(const pardev_tensor* tensor, void* data,
                                    size_t size) {
  return Guard([&] {
    return Need(tensor, "tensor")
        ->tensor->CopyToHost(
            SpanOf(static_cast<std::byte*>(data), size, "data"));
  });
}

pardev_error* pardev_tensor_from_dlpack(pardev_device* device,
                                        DLManagedTensorVersioned* source,
                                        void* stream, pardev_tensor** tensor) {
  pardev_error* const error = Guard([&] {
    Need(source, "source");
    Need(tensor, "tensor");
    Device& target = *Need(device, "device")->device;
    Tensor made =
        Value(FromDLPack(std::exchange(source, nullptr), target, stream));
    *tensor = new pardev_tensor{std::move(made)};
  });
  const auto* const refused = reinterpret_cast<const ManagedHead*>(source);
  if (refused != nullptr && refused->deleter != nullptr) {
    refused->deleter(source);
  }
  return error;
}

pardev_error* pardev_tensor_to_dlpack(const pardev_tensor* tensor,
                                      const pardev_dlpack_options* options,
                                      DLManagedTensorVersioned** result) {
  return Guard([&] {
    const pardev_dlpack_options known = Read(options, "options");
    Need(result, "result");
    *result =
        Value(ToDLPack(Need(tensor, "tensor")->tensor,
                       {known.stream, known.copy != 0, known.to_host != 0}));
  });
}

pardev_error* pardev_tensor_get_info(const pardev_tensor* tensor,
                                     pardev_tensor_info* info) {
  return Guard([&] {
    const TensorHandle& handle = *Need(tensor, "tensor")->tensor;
    const Shape shape = Value(handle.shape());
    pardev_tensor_info result = {.dtype = static_cast<int>(handle.dtype()),
                                 .ndim = static_cast<int>(shape.size()),
                                 .data = handle.data(),
                                 .value = ValueOf(handle)};
    InRange(result.ndim, "ndim", 0, PARDEV_MAX_NDIM);
    std::copy(shape.begin(), shape.end(), result.shape);
    Write(result, info);
  });
}

void pardev_tensor_destroy(pardev_tensor* tensor) { delete tensor; }

pardev_error* pardev_outputs_add(pardev_outputs* outputs,
                                 const pardev_tensor* tensor) {
  return Guard([&] {
    Need(outputs, "outputs")->tensors.push_back(Need(tensor, "tensor")->tensor);
  });
}

}  // extern "C"
}  // namespace pardev::internal::c

void* pardev_tensor::operator new(size_t size) {
  void* const block = std::exchange(pardev::internal::c::spare.block, nullptr);
  return block != nullptr ? block : pardev::internal::c::NewBlock(size);
}

void pardev_tensor::operator delete(void* block) {
  auto& [kept, is_freed_at_exit] = pardev::internal::c::spare;
  if (is_freed_at_exit) std::swap(kept, block);
  if (block != nullptr) ::operator delete(block);
}
