#include "hosts/eager/eager_device.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "device_thread/float_mode.h"
#include "hosts/eager/builtin_ops.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/shape_functions.h"
#include "hosts/eager/variable.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {
namespace {

// An error names at most this many of the functions that it passes through.
constexpr int kNamedCalls = 8;

// How many calls of registered ops this thread is in.
thread_local int call_depth = 0;

class BoundScope final : public FunctionScope {
 public:
  BoundScope(Device& device, Replica* replica)
      : device_(device), replica_(replica) {}

  Device& device() const override { return device_; }
  Replica* replica() const override { return replica_; }

  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) override {
    if (replica_ == nullptr) return device_.Dispatch(op, inputs, nullptr);
    if (replica_->stop_token().stop_requested()) {
      return absl::CancelledError("the execution was asked to stop");
    }
    // The replica's device is another when a custom device wraps this one.
    return &replica_->device() == &device_
               ? replica_->Execute(op, inputs)
               : device_.Dispatch(op, inputs, replica_);
  }

 private:
  Device& device_;
  Replica* replica_;
};

absl::Status CheckSignature(const OpDefinition& definition, const Op& op,
                            size_t input_count) {
  if (definition.input_count != OpDefinition::kAnyInputs &&
      std::cmp_not_equal(input_count, definition.input_count)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the number of inputs must be ", definition.input_count,
                     ", but is ", input_count));
  }
  for (const auto& [name, value] : op.attributes) {
    if (!absl::c_linear_search(definition.attributes, name)) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no attribute \"", name, "\"; the op has ",
                       definition.attributes.empty()
                           ? "none"
                           : absl::StrJoin(definition.attributes, ", ")));
    }
  }
  return absl::OkStatus();
}

bool ShareAnArithmeticSpec(const Tensor& a, const Tensor& b) {
  return IsArithmetic(a->dtype()) && a->dtype() == b->dtype() &&
         DenseTensor::Of(a).dense_spec() == DenseTensor::Of(b).dense_spec();
}

// Builds no lists of specs, which would be much of the cost of a small op.
absl::StatusOr<Tensors> RunElementwise(const OpCall& call) {
  const KernelInput inputs[] = {DenseTensor::Of(call.inputs.front()).AsInput(),
                                DenseTensor::Of(call.inputs.back()).AsInput()};
  absl::StatusOr<Tensor> output =
      DenseTensor::Create(call.device, TensorSpec(inputs[0].spec()));
  absl::Status status = output.status();
  if (status.ok()) {
    status = call.kernel({call.attributes,
                          {inputs, call.inputs.size()},
                          {DenseTensor::Of(*output).AsOutput()},
                          call.device,
                          call.replica});
  }
  absl::StatusOr<Tensors> outputs(absl::in_place);
  if (status.ok()) {
    outputs->push_back(*std::move(output));
  } else {
    outputs = std::move(status);
  }
  return outputs;
}

}  // namespace

absl::Status CheckIsValue(const Tensor& tensor) {
  if (tensor->dtype() != DType::kResource) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "an input is a variable, where a value is needed; read the variable "
      "first");
}

bool EagerDevice::Holds(const Tensor& tensor) const {
  return tensor != nullptr && tensor->device().get() == this &&
         (DenseTensor::From(tensor) != nullptr ||
          Variable::From(tensor) != nullptr);
}

absl::StatusOr<Tensors> EagerDevice::Dispatch(const Op& op,
                                              absl::Span<const Tensor> inputs,
                                              Replica* replica) {
  absl::StatusOr<Tensors> outputs =
      CatchExceptions([&]() -> absl::StatusOr<Tensors> {
        PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
        Tensors imported;
        if (!absl::c_all_of(inputs,
                            [this](const Tensor& x) { return Holds(x); })) {
          PARDEV_ASSIGN_OR_RETURN(imported, ImportAll(inputs));
          inputs = imported;
        }
        const OpDefinition* builtin = FindBuiltinOp(op.name);
        return builtin != nullptr ? RunBuiltin(*builtin, op, inputs, replica)
                                  : RunRegistered(op, inputs, replica);
      });
  if (outputs.ok()) return outputs;
  const OpDefinition* builtin = FindBuiltinOp(op.name);
  if (call_depth < kNamedCalls || builtin != nullptr) {
    // A parallel device and an enclosing function name the device themselves.
    const bool named = replica != nullptr || call_depth > 0;
    outputs =
        WithContext(outputs.status(),
                    named ? op.name : absl::StrCat(op.name, " on ", name()));
  }
  if (replica != nullptr && builtin != nullptr &&
      builtin->is_collective != nullptr &&
      builtin->is_collective(op.attributes)) {
    replica->Fail(outputs.status());
  }
  return outputs;
}

absl::StatusOr<Tensors> EagerDevice::RunBuiltin(const OpDefinition& definition,
                                                const Op& op,
                                                absl::Span<const Tensor> inputs,
                                                Replica* replica) {
  PARDEV_RETURN_IF_ERROR(CheckSignature(definition, op, inputs.size()));
  const DefaultFloatMode default_mode;
  const OpCall call = {*this, op.attributes, inputs, replica,
                       definition.kernels[static_cast<size_t>(type_)]};
  if (definition.handler != nullptr) return definition.handler(call);
  if (definition.elementwise && type_ == DeviceType::kCpu &&
      ShareAnArithmeticSpec(inputs.front(), inputs.back())) {
    return RunElementwise(call);
  }
  return RunKernel(definition, op, inputs, replica);
}

absl::StatusOr<Tensors> EagerDevice::RunRegistered(
    const Op& op, absl::Span<const Tensor> inputs, Replica* replica) {
  std::shared_ptr<const OpDefinition> definition;
  if (const std::shared_ptr<const OpRegistry> registry = registry_.lock()) {
    definition = registry->Find(op.name);
  } else {
    return absl::NotFoundError(
        "there is no such built-in op, and the context that held any others "
        "has been destroyed");
  }
  if (definition == nullptr) {
    return absl::NotFoundError(
        "there is no such op; register it with the device's context");
  }
  if (call_depth >= kMaxCallDepth) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "calls of ", op.name,
        " and other functions are nested past the limit of ", kMaxCallDepth));
  }
  ++call_depth;
  const absl::Cleanup leave = [] { --call_depth; };
  if (!definition->function) return RunKernel(*definition, op, inputs, replica);
  BoundScope scope(*this, replica);
  PARDEV_ASSIGN_OR_RETURN(Tensors outputs,
                          definition->function(scope, inputs, op.attributes));
  if (replica != nullptr && &replica->device() == this) {
    // A captured parallel tensor stands for this replica's component.
    for (Tensor& output : outputs) {
      if (ParallelTensor::From(output) == nullptr) continue;
      PARDEV_ASSIGN_OR_RETURN(output, replica->Local(output));
    }
  }
  return ImportAll(outputs);
}

absl::StatusOr<Tensors> EagerDevice::RunKernel(const OpDefinition& definition,
                                               const Op& op,
                                               absl::Span<const Tensor> inputs,
                                               Replica* replica) {
  const Kernel& kernel = definition.kernels[static_cast<size_t>(type_)];
  if (!kernel) {
    return absl::UnimplementedError(
        "the op has no kernel for this type of device; call RegisterKernel");
  }
  absl::InlinedVector<TensorSpec, 3> input_specs;
  absl::InlinedVector<KernelInput, 3> input_buffers;
  for (const Tensor& input : inputs) {
    PARDEV_RETURN_IF_ERROR(CheckIsValue(input));
    input_specs.push_back(DenseTensor::Of(input).dense_spec());
    input_buffers.push_back(DenseTensor::Of(input).AsInput());
  }
  absl::StatusOr<TensorSpecs> specs =
      definition.shape_function(op.attributes, input_specs);
  if (!specs.ok()) return std::move(specs).status();
  if (definition.forwards_input && specs->front() == input_specs.front()) {
    return Tensors{inputs.front()};
  }
  // First, so that the outputs inherit a failure of the work behind the inputs.
  for (const Tensor& input : inputs) {
    PARDEV_RETURN_IF_ERROR(DenseTensor::Of(input).OrderRead());
  }
  Tensors outputs;
  absl::InlinedVector<KernelOutput, 2> output_buffers;
  for (TensorSpec& spec : *specs) {
    PARDEV_ASSIGN_OR_RETURN(Tensor output,
                            DenseTensor::Create(*this, std::move(spec)));
    output_buffers.push_back(DenseTensor::Of(output).AsOutput());
    outputs.push_back(std::move(output));
  }
  PARDEV_RETURN_IF_ERROR(Launch(
      kernel, {op.attributes, input_buffers, output_buffers, *this, replica}));
  return outputs;
}

absl::StatusOr<Allocation> EagerDevice::Allocate(const TensorSpec& spec) {
  return CatchExceptions([&]() -> absl::StatusOr<Allocation> {
    PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
    PARDEV_ASSIGN_OR_RETURN(Tensor tensor,
                            DenseTensor::Create(*this, TensorSpec(spec)));
    void* data = DenseTensor::Of(tensor).AsOutput().data();
    return Allocation{std::move(tensor), data};
  });
}

absl::StatusOr<Tensor> EagerDevice::CopyFromHost(
    const TensorSpec& spec, absl::Span<const std::byte> bytes) {
  PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
  if (bytes.size() != size) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec.ToString(), " has ", size, " bytes, but ",
                     bytes.size(), " were given"));
  }
  if (spec.dtype == DType::kBool &&
      absl::c_any_of(bytes, [](std::byte b) { return b > std::byte{1}; })) {
    // Any nonzero byte is true, but kernels may read only 0 and 1 as bool.
    PARDEV_ASSIGN_OR_RETURN(const HostBytes flags, HostBytes::Allocate(spec));
    absl::c_transform(bytes, flags.bytes().begin(),
                      [](std::byte b) { return std::min(b, std::byte{1}); });
    return CopyFromHost(spec, flags.bytes());
  }
  PARDEV_ASSIGN_OR_RETURN(Allocation result, Allocate(spec));
  if (size > 0) {
    PARDEV_RETURN_IF_ERROR(
        Upload(DenseTensor::Of(result.tensor), bytes.data()));
  }
  return std::move(result.tensor);
}

absl::StatusOr<Tensor> EagerDevice::BorrowFromHost(
    const TensorSpec& spec, absl::Span<const std::byte> bytes,
    const std::shared_ptr<const void>& owner) {
  PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
  const auto address = reinterpret_cast<uintptr_t>(bytes.data());
  if (!traits().host_memory || size == 0 || size != bytes.size() ||
      owner == nullptr || spec.dtype == DType::kBool ||
      address % ElementSize(spec.dtype) != 0) {
    return CopyFromHost(spec, bytes);
  }
  return DenseTensor::Borrow(*this, spec, const_cast<std::byte*>(bytes.data()),
                             owner, /*read_only=*/true);
}

absl::StatusOr<Tensor> EagerDevice::Clone(const Tensor& tensor) {
  const DenseTensor& source = DenseTensor::Of(tensor);
  PARDEV_ASSIGN_OR_RETURN(Allocation result, Allocate(source.dense_spec()));
  if (source.byte_size() > 0) {
    PARDEV_RETURN_IF_ERROR(Copy(DenseTensor::Of(result.tensor), source));
  }
  return std::move(result.tensor);
}

absl::StatusOr<Tensor> EagerDevice::CopyIn(const Tensor& tensor) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  return CatchExceptions([&] { return Import(tensor); });
}

absl::StatusOr<Tensor> EagerDevice::Import(const Tensor& tensor) {
  PARDEV_RETURN_IF_ERROR(CheckNotNull(tensor));
  if (const DenseTensor* dense = DenseTensor::From(tensor)) {
    if (tensor->device().get() == this) return tensor;
    if (traits().host_memory && tensor->device()->traits().host_memory) {
      return DenseTensor::View(*this, tensor, dense->dense_spec().shape);
    }
    return Clone(tensor);
  }
  if (const Variable* variable = Variable::From(tensor)) {
    return variable->SnapshotOn(*this);
  }
  if (const ParallelTensor* parallel = ParallelTensor::From(tensor);
      parallel != nullptr && parallel->replicas().size() == 1) {
    return Import(parallel->replicas().front());
  }
  if (tensor->dtype() == DType::kResource) {
    return absl::InvalidArgumentError(
        absl::StrCat("a variable of ", tensor->device()->name(),
                     " cannot be copied to ", name(), "; read it first"));
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes copy, HostBytes::CopyOf(*tensor));
  return CopyFromHost(copy.spec(), copy.bytes());
}

absl::StatusOr<Tensors> EagerDevice::ImportAll(
    absl::Span<const Tensor> tensors) {
  Tensors result(tensors.begin(), tensors.end());
  for (Tensor& tensor : result) {
    if (Holds(tensor)) continue;
    PARDEV_ASSIGN_OR_RETURN(tensor, Import(tensor));
  }
  return result;
}

}  // namespace pardev::internal
