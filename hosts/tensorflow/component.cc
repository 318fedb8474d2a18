#include "hosts/tensorflow/component.h"

#include <algorithm>
#include <any>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/cuda_device.h"
#include "hosts/tensorflow/custom_ops.h"
#include "hosts/tensorflow/gpu_handover.h"
#include "parallel_device/caching_allocator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::tf {
namespace {

constexpr absl::string_view kBodyAttribute = "body";
constexpr size_t kCacheLimit = size_t{512} << 20;
constexpr size_t kSummaryStrings = 3;
constexpr size_t kSummaryStringLength = 32;

constexpr std::pair<DType, Type> kTypes[] = {
    {DType::kBool, Type::kBool},
    {DType::kInt8, Type::kInt8},
    {DType::kUint8, Type::kUint8},
    {DType::kInt16, Type::kInt16},
    {DType::kUint16, Type::kUint16},
    {DType::kInt32, Type::kInt32},
    {DType::kUint32, Type::kUint32},
    {DType::kInt64, Type::kInt64},
    {DType::kUint64, Type::kUint64},
    {DType::kFloat16, Type::kFloat16},
    {DType::kBFloat16, Type::kBFloat16},
    {DType::kFloat32, Type::kFloat32},
    {DType::kFloat64, Type::kFloat64},
    {DType::kResource, Type::kResource},
    {DType::kComplex64, Type::kComplex64},
    {DType::kComplex128, Type::kComplex128},
    {DType::kFloat8E5M2, Type::kFloat8E5M2},
    {DType::kFloat8E4M3Fn, Type::kFloat8E4M3Fn},
    {DType::kFloat8E4M3Fnuz, Type::kFloat8E4M3Fnuz},
    {DType::kFloat8E4M3B11Fnuz, Type::kFloat8E4M3B11Fnuz},
    {DType::kFloat8E5M2Fnuz, Type::kFloat8E5M2Fnuz}};

DType ToDType(Type type) {
  for (const auto& [dtype, theirs] : kTypes) {
    if (theirs == type) return dtype;
  }
  return DType::kOpaque;
}

absl::StatusOr<Type> FromDType(DType dtype) {
  for (const auto& [ours, type] : kTypes) {
    if (ours == dtype) return type;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("TensorFlow has no ", DTypeName(dtype)));
}

// Holds the results of collectives. TensorFlow's own allocator maps a large
// block afresh each time, and its page faults cost more than the reduction.
CachingAllocator& Allocator() {
  static auto* const allocator =
      new CachingAllocator(std::nullopt, kCacheLimit);
  return *allocator;
}

struct NewTensor {
  Handle handle;
  void* data = nullptr;
};

// An unfilled tensor on the local CPU named `cpu`.
absl::StatusOr<NewTensor> AllocateOnCpu(TFE_Context* context, const char* cpu,
                                        const TensorSpec& spec) {
  PARDEV_ASSIGN_OR_RETURN(const size_t bytes, spec.ByteSize());
  PARDEV_ASSIGN_OR_RETURN(const Type type, FromDType(spec.dtype));
  PARDEV_ASSIGN_OR_RETURN(void* const data,
                          Allocator().Allocate(std::max<size_t>(bytes, 1)));
  const auto release = [](void* block, size_t size, void* /*unused*/) {
    Allocator().Free(block, std::max<size_t>(size, 1));
  };
  const CallStatus call;
  Handle handle(api.TFE_NewTensorHandleFromDeviceMemory(
      context, cpu, type, spec.shape.data(),
      static_cast<int>(spec.shape.size()), data, bytes, release, nullptr,
      call.get()));
  PARDEV_RETURN_IF_ERROR(call.status());
  return NewTensor{std::move(handle), data};
}

// The same on a local GPU, from TensorFlow's allocator, which by default has
// nearly all of its memory. As bytes, since an op's int32 would go to the host.
absl::StatusOr<NewTensor> AllocateOnGpu(TFE_Context* context, const char* gpu,
                                        const TensorSpec& spec) {
  PARDEV_ASSIGN_OR_RETURN(const size_t bytes, spec.ByteSize());
  PARDEV_ASSIGN_OR_RETURN(const Type type, FromDType(spec.dtype));
  PARDEV_ASSIGN_OR_RETURN(const NewTensor size,
                          AllocateOnCpu(context, "CPU:0", {DType::kInt64, {}}));
  *static_cast<int64_t*>(size.data) = static_cast<int64_t>(bytes);
  const CallStatus call;
  const Owned<TFE_Op> op(api.TFE_NewOp(context, kAllocateOp, call.get()));
  if (call.ok()) api.TFE_OpReset(op.get(), kAllocateOp, gpu, call.get());
  if (call.ok()) api.TFE_OpAddInput(op.get(), size.handle.get(), call.get());
  TFE_TensorHandle* output = nullptr;
  int count = 1;
  if (call.ok()) api.TFE_Execute(op.get(), &output, &count, call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  Handle block(output);
  PARDEV_ASSIGN_OR_RETURN(void* const data, AddressOf(block.get()));
  Handle handle(api.TFE_NewTensorHandleFromDeviceMemory(
      context, gpu, type, spec.shape.data(),
      static_cast<int>(spec.shape.size()), data, bytes,
      DeleteOwner<TFE_TensorHandle>, block.release(), call.get()));
  PARDEV_RETURN_IF_ERROR(call.status());
  return NewTensor{std::move(handle), data};
}

absl::StatusOr<Handle> CopyTo(TFE_TensorHandle* handle, TFE_Context* context,
                              const std::string& device) {
  const CallStatus call;
  Handle copy(api.TFE_TensorHandleCopyToDevice(handle, context, device.c_str(),
                                               call.get()));
  PARDEV_RETURN_IF_ERROR(call.status());
  return copy;
}

absl::string_view BytesOf(const TF_Tensor* tensor) {
  return {static_cast<const char*>(api.TF_TensorData(tensor)),
          api.TF_TensorByteSize(tensor)};
}

std::vector<absl::string_view> StringsOf(const TF_Tensor* tensor) {
  const absl::string_view bytes = BytesOf(tensor);
  std::vector<absl::string_view> strings(api.TF_TensorElementCount(tensor));
  for (size_t i = 0; i < strings.size(); ++i) {
    const char* element = bytes.data() + (bytes.size() / strings.size() * i);
    strings[i] = {api.TF_StringGetDataPointer(element),
                  api.TF_StringGetSize(element)};
  }
  return strings;
}

}  // namespace

Handle Share(TFE_TensorHandle* handle) {
  return Handle(
      api.TFE_TensorHandleCopySharingTensor(handle, CallStatus().get()));
}

Op MakeOp(std::string name, const OpBody& body) {
  Op op = {std::move(name)};
  op.attributes.Set(kBodyAttribute, std::any(&body));
  return op;
}

absl::StatusOr<std::shared_ptr<Component>> Component::Create(
    TFE_Context* context, const std::string& name) {
  // A tensor that has been copied to the device knows its full name.
  PARDEV_ASSIGN_OR_RETURN(
      const NewTensor probe,
      AllocateOnCpu(context, "CPU:0", {DType::kFloat32, {0}}));
  const absl::StatusOr<Handle> placed =
      CopyTo(probe.handle.get(), context, name);
  if (!placed.ok()) {
    return WithContext(placed.status(),
                       absl::StrCat("cannot use the component \"", name, "\""));
  }
  const CallStatus call;
  const char* full_name =
      api.TFE_TensorHandleDeviceName(placed->get(), call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  const Owned<Buffer> host(api.TF_NewBuffer());
  api.TFE_HostAddressSpace(context, host.get());
  const std::string local_prefix = absl::StrCat(host->view(), "/device:");
  std::optional<int> cuda_device;
  if (absl::StartsWith(full_name, local_prefix + "GPU:")) {
    // TensorFlow numbers its visible and logical GPUs for itself.
    PARDEV_ASSIGN_OR_RETURN(
        const NewTensor byte,
        AllocateOnGpu(context, full_name, {DType::kUint8, {}}));
    cuda_device = CudaDeviceOf(byte.data);
  }
  return std::shared_ptr<Component>(
      new Component(context, full_name, local_prefix, cuda_device));
}

Component::Component(TFE_Context* context, const std::string& full_name,
                     const std::string& local_prefix,
                     std::optional<int> cuda_device)
    : Device(std::string(absl::StripPrefix(full_name, local_prefix)),
             {.host_memory = absl::StartsWith(full_name, local_prefix + "CPU:"),
              .runs_on_any_thread = true,
              .cuda_device = cuda_device}),
      context_(context),
      full_name_(full_name),
      remote_(!absl::StartsWith(full_name, local_prefix)) {}

Tensor Component::Wrap(Handle handle) {
  return std::make_shared<const ComponentTensor>(shared_from_this(),
                                                 std::move(handle));
}

absl::StatusOr<Tensor> Component::Adopt(TFE_TensorHandle* handle) {
  const CallStatus call;
  const char* device = api.TFE_TensorHandleDeviceName(handle, call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  if (full_name_ == device ||
      api.TFE_TensorHandleDataType(handle) == Type::kResource) {
    return Wrap(Share(handle));
  }
  PARDEV_ASSIGN_OR_RETURN(Handle copy, CopyTo(handle, context_, full_name_));
  return Wrap(std::move(copy));
}

absl::StatusOr<Tensors> Component::Dispatch(const Op& op,
                                            absl::Span<const Tensor> inputs,
                                            Replica* replica) {
  const Attribute* attribute = op.attributes.Find(kBodyAttribute);
  const auto* body = std::any_cast<const OpBody*>(
      attribute == nullptr ? nullptr : attribute->As<std::any>());
  if (body == nullptr || replica == nullptr) {
    return absl::UnimplementedError(absl::StrCat(
        name(), " is a TensorFlow device; run ops on it through TensorFlow"));
  }
  return (**body)(*replica, inputs);
}

absl::StatusOr<Tensor> Component::CopyFromHost(
    const TensorSpec& spec, absl::Span<const std::byte> bytes) {
  PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
  if (size != bytes.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        spec.ToString(), " has ", size, " bytes, but got ", bytes.size()));
  }
  PARDEV_ASSIGN_OR_RETURN(const NewTensor host,
                          AllocateOnCpu(context_, "CPU:0", spec));
  std::ranges::copy(bytes, static_cast<std::byte*>(host.data));
  return Adopt(host.handle.get());
}

absl::StatusOr<Allocation> Component::Allocate(const TensorSpec& spec) {
  if (traits().cuda_device) {
    PARDEV_ASSIGN_OR_RETURN(NewTensor gpu,
                            AllocateOnGpu(context_, full_name_.c_str(), spec));
    Lend(gpu.handle.get());
    return Allocation{std::make_shared<const ComponentTensor>(
                          shared_from_this(), std::move(gpu.handle), gpu.data),
                      gpu.data};
  }
  if (!traits().host_memory) return Device::Allocate(spec);
  PARDEV_ASSIGN_OR_RETURN(NewTensor host,
                          AllocateOnCpu(context_, full_name_.c_str(), spec));
  return Allocation{Wrap(std::move(host.handle)), host.data};
}

ComponentTensor::ComponentTensor(std::shared_ptr<Device> device, Handle handle,
                                 const void* gpu_data)
    : TensorHandle(std::move(device),
                   ToDType(api.TFE_TensorHandleDataType(handle.get()))),
      handle_(std::move(handle)),
      gpu_data_(gpu_data) {}

absl::StatusOr<Shape> ComponentTensor::shape() const {
  const CallStatus call;
  const int rank = api.TFE_TensorHandleNumDims(handle(), call.get());
  Shape shape;
  for (int i = 0; i < rank && call.ok(); ++i) {
    shape.push_back(api.TFE_TensorHandleDim(handle(), i, call.get()));
  }
  PARDEV_RETURN_IF_ERROR(call.status());
  return shape;
}

absl::StatusOr<Owned<TF_Tensor>> ComponentTensor::Resolve() const {
  if (type() == Type::kResource || type() == Type::kVariant) {
    return absl::UnimplementedError(
        "a resource or a variant has no value to read");
  }
  const CallStatus call;
  Owned<TF_Tensor> tensor(api.TFE_TensorHandleResolve(handle(), call.get()));
  PARDEV_RETURN_IF_ERROR(call.status());
  return tensor;
}

// An int32 "on a GPU" is often on the host, and a function may leave its result
// on any device.
absl::StatusOr<Handle> ComponentTensor::In(const std::string& device) const {
  const CallStatus call;
  const char* backing =
      api.TFE_TensorHandleBackingDeviceName(handle(), call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  if (device == backing) return Share(handle());
  return CopyTo(handle(), component().context(), device);
}

absl::StatusOr<Tensor> ComponentTensor::LendOnGpu() const {
  PARDEV_ASSIGN_OR_RETURN(Handle placed, In(component().full_name()));
  PARDEV_ASSIGN_OR_RETURN(const void* const address, AddressOf(placed.get()));
  Lend(placed.get());
  return std::make_shared<const ComponentTensor>(device(), std::move(placed),
                                                 address);
}

absl::StatusOr<bool> ComponentTensor::Equals(
    const ComponentTensor& other) const {
  PARDEV_ASSIGN_OR_RETURN(const Shape own_shape, shape());
  PARDEV_ASSIGN_OR_RETURN(const Shape other_shape, other.shape());
  if (own_shape != other_shape) return false;
  PARDEV_ASSIGN_OR_RETURN(const Owned<TF_Tensor> left, Resolve());
  PARDEV_ASSIGN_OR_RETURN(const Owned<TF_Tensor> right, other.Resolve());
  if (api.TF_TensorData(left.get()) == api.TF_TensorData(right.get())) {
    return true;
  }
  return type() == Type::kString
             ? StringsOf(left.get()) == StringsOf(right.get())
             : BytesOf(left.get()) == BytesOf(right.get());
}

absl::Status ComponentTensor::CopyToHost(
    absl::Span<std::byte> destination) const {
  PARDEV_ASSIGN_OR_RETURN(const Owned<TF_Tensor> tensor, Resolve());
  const absl::string_view bytes = BytesOf(tensor.get());
  if (!HasBytes(dtype()) || bytes.size() != destination.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a tensor of ", DTypeName(dtype()), " with ", bytes.size(),
                     " bytes cannot be copied into ", destination.size()));
  }
  std::ranges::copy(bytes, reinterpret_cast<char*>(destination.data()));
  return absl::OkStatus();
}

// Not the handle's own pointer: a function may leave its result on any device.
const void* ComponentTensor::data() const {
  if (!device()->traits().host_memory) return gpu_data_;
  std::call_once(resolve_once_, [this] {
    if (auto tensor = Resolve(); tensor.ok()) resolved_ = *std::move(tensor);
  });
  return resolved_ == nullptr ? nullptr : api.TF_TensorData(resolved_.get());
}

std::string ComponentTensor::Summary() const {
  if (type() != Type::kString) return TensorHandle::Summary();
  const absl::StatusOr<Owned<TF_Tensor>> tensor = Resolve();
  if (!tensor.ok()) return absl::StrCat("<", tensor.status().message(), ">");
  const std::vector<absl::string_view> strings = StringsOf(tensor->get());
  std::string text = "[";
  for (size_t i = 0; i < strings.size(); ++i) {
    if (i > 0) text += ", ";
    if (i == kSummaryStrings) return text + "...]";
    absl::StrAppend(&text, "\"",
                    absl::CEscape(strings[i].substr(0, kSummaryStringLength)),
                    strings[i].size() > kSummaryStringLength ? "...\"" : "\"");
  }
  return text + "]";
}

}  // namespace pardev::internal::tf
