#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "device_thread/errors.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "hosts/eager/handlers.h"
#include "hosts/eager/op_attributes.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/shape_functions.h"
#include "hosts/eager/variable.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::handlers {
namespace {

absl::StatusOr<Variable::WriteAccess> AcquireInput(const OpCall& call,
                                                   size_t index,
                                                   const TensorSpec& spec) {
  PARDEV_ASSIGN_OR_RETURN(const Variable* variable, VariableInput(call, index));
  return variable->AcquireFor(spec);
}

template <typename T>
absl::StatusOr<std::optional<T>> Optional(const Attributes& attributes,
                                          absl::string_view name) {
  if (attributes.Find(name) == nullptr) return std::optional<T>();
  PARDEV_ASSIGN_OR_RETURN(T value, attributes.Get<T>(name));
  return std::optional<T>(std::move(value));
}

struct MomentumUpdate {
  Variable::WriteAccess variable;
  Variable::WriteAccess velocity;
  KernelInput gradient;
};

absl::StatusOr<MomentumUpdate> PrepareMomentum(const OpCall& call,
                                               size_t first) {
  PARDEV_ASSIGN_OR_RETURN(const KernelInput gradient,
                          ValueInput(call, first + 2));
  PARDEV_RETURN_IF_ERROR(CheckFloat(gradient.spec().dtype));
  PARDEV_ASSIGN_OR_RETURN(Variable::WriteAccess variable,
                          AcquireInput(call, first, gradient.spec()));
  PARDEV_ASSIGN_OR_RETURN(Variable::WriteAccess velocity,
                          AcquireInput(call, first + 1, gradient.spec()));
  if (call.inputs[first] == call.inputs[first + 1]) {
    return absl::InvalidArgumentError("a variable cannot be its own velocity");
  }
  return MomentumUpdate{std::move(variable), std::move(velocity), gradient};
}

}  // namespace

absl::StatusOr<const Variable*> VariableInput(const OpCall& call,
                                              size_t index) {
  if (const Variable* variable = Variable::From(call.inputs[index])) {
    return variable;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "input ", index, " must be a variable, but is ",
      DenseTensor::Of(call.inputs[index]).dense_spec().ToString()));
}

absl::StatusOr<KernelInput> ValueInput(const OpCall& call, size_t index) {
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[index]));
  const DenseTensor& value = DenseTensor::Of(call.inputs[index]);
  PARDEV_RETURN_IF_ERROR(value.OrderRead());
  return value.AsInput();
}

absl::StatusOr<Tensors> MakeVariable(const OpCall& call) {
  if (call.inputs.size() > 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the number of inputs must be 0 or 1, but is ", call.inputs.size()));
  }
  PARDEV_ASSIGN_OR_RETURN(const std::optional<DType> dtype,
                          Optional<DType>(call.attributes, "dtype"));
  PARDEV_ASSIGN_OR_RETURN(const std::optional<Shape> shape,
                          Optional<Shape>(call.attributes, "shape"));
  const TensorSpec declared = {dtype.value_or(DType::kFloat32),
                               shape.value_or(Shape())};
  PARDEV_RETURN_IF_ERROR(declared.ByteSize().status());
  auto variable = std::make_shared<Variable>(call.device, dtype, shape);
  if (!call.inputs.empty()) {
    PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[0]));
    PARDEV_RETURN_IF_ERROR(variable->Assign(call.inputs[0]));
  }
  return Tensors{std::move(variable)};
}

absl::StatusOr<Tensors> ReadVariable(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const Variable* variable, VariableInput(call, 0));
  PARDEV_ASSIGN_OR_RETURN(Tensor value, variable->Read());
  return Tensors{std::move(value)};
}

absl::StatusOr<Tensors> AssignVariable(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const Variable* variable, VariableInput(call, 0));
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[1]));
  PARDEV_RETURN_IF_ERROR(variable->Assign(call.inputs[1]));
  return Tensors();
}

absl::StatusOr<Tensors> DestroyVariable(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const Variable* variable, VariableInput(call, 0));
  PARDEV_RETURN_IF_ERROR(variable->Destroy());
  return Tensors();
}

absl::StatusOr<Tensors> AssignAddVariable(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const KernelInput value, ValueInput(call, 1));
  PARDEV_RETURN_IF_ERROR(CheckArithmetic(value.spec().dtype));
  PARDEV_ASSIGN_OR_RETURN(const Variable::WriteAccess access,
                          AcquireInput(call, 0, value.spec()));
  const std::scoped_lock lock(access.mutex());
  PARDEV_ASSIGN_OR_RETURN(const KernelOutput total, access.Memory());
  PARDEV_RETURN_IF_ERROR(call.device.Launch(
      call.kernel,
      {call.attributes, {value}, {total}, call.device, call.replica}));
  return Tensors();
}

absl::StatusOr<Tensors> ApplyMomentum(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const ops::MomentumOptions options,
                          ParseMomentum(call.attributes));
  if (call.inputs.size() % 3 != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the inputs must be triples of variable, velocity and "
                     "gradient, but there are ",
                     call.inputs.size()));
  }
  std::vector<MomentumUpdate> updates;
  updates.reserve(call.inputs.size() / 3);
  for (size_t first = 0; first < call.inputs.size(); first += 3) {
    absl::StatusOr<MomentumUpdate> update = PrepareMomentum(call, first);
    if (!update.ok()) {
      return WithContext(update.status(), absl::StrCat("triple ", first / 3));
    }
    updates.push_back(*std::move(update));
  }
  if (options.synchronized && call.replica != nullptr) {
    PARDEV_RETURN_IF_ERROR(call.replica->Barrier());
  }
  for (const auto& [variable, velocity, gradient] : updates) {
    const std::scoped_lock lock(variable.mutex(), velocity.mutex());
    PARDEV_ASSIGN_OR_RETURN(const KernelOutput weights, variable.Memory());
    PARDEV_ASSIGN_OR_RETURN(const KernelOutput velocities, velocity.Memory());
    PARDEV_RETURN_IF_ERROR(
        call.device.Launch(call.kernel, {call.attributes,
                                         {gradient},
                                         {weights, velocities},
                                         call.device,
                                         call.replica}));
  }
  return Tensors();
}

}  // namespace pardev::internal::handlers
