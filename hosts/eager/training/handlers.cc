// The training ops that work on handles.

#include "hosts/eager/handlers.h"

#include <algorithm>
#include <any>
#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "device_thread/errors.h"
#include "hosts/eager/builtin_ops.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "hosts/eager/op_attributes.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/shape_functions.h"
#include "hosts/eager/training/arguments.h"
#include "hosts/eager/training/ops.h"
#include "hosts/eager/variable.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::training::handlers {
namespace {

using internal::handlers::ValueInput;
using internal::handlers::VariableInput;

using KernelInputs = absl::InlinedVector<KernelInput, 5>;
using KernelOutputs = absl::InlinedVector<KernelOutput, 3>;

// The part of the first input that "offset" and "shape" name.
struct Part {
  TensorSpec spec;
  int64_t offset;
  int64_t size;
};

absl::StatusOr<Part> ParsePart(const OpCall& call) {
  if (call.inputs.empty()) return absl::InvalidArgumentError("no input");
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[0]));
  const KernelInput whole = DenseTensor::Of(call.inputs[0]).AsInput();
  Part part = {.spec = {whole.spec().dtype}};
  PARDEV_ASSIGN_OR_RETURN(part.spec.shape, call.attributes.Get<Shape>("shape"));
  PARDEV_ASSIGN_OR_RETURN(part.offset, call.attributes.Get<int64_t>("offset"));
  PARDEV_ASSIGN_OR_RETURN(part.size, ElementCount(part.spec.shape));
  if (part.offset >= 0 &&
      part.offset <= static_cast<int64_t>(whole.size()) - part.size) {
    return part;
  }
  return absl::InvalidArgumentError(
      absl::StrCat(whole.spec().ToString(), " has no ", part.size,
                   " elements from ", part.offset, " on"));
}

const Kernel& KernelOf(const OpCall& call, const OpDefinition& definition) {
  return definition.kernels[static_cast<size_t>(call.device.type())];
}

// How Write runs its op.
struct Writer {
  const Kernel* kernel;
  TensorSpecs outputs;
};

absl::StatusOr<Writer> FindWriter(const OpCall& call, const Op& op,
                                  const KernelInputs& inputs) {
  absl::InlinedVector<TensorSpec, 5> specs;
  for (const KernelInput& input : inputs) specs.push_back(input.spec());
  const OpDefinition* definition = FindBuiltinOp(op.name);
  const bool adds = op.name == "AssignAddVariableOp";
  if (specs.size() == 1 && (adds || op.name == "Identity")) {
    PARDEV_RETURN_IF_ERROR(CheckArithmetic(specs[0].dtype));
    return Writer{&KernelOf(call, adds ? *definition : *FindBuiltinOp("Cast")),
                  {specs[0]}};
  }
  if (definition == nullptr || !definition->shape_function ||
      (definition->input_count != OpDefinition::kAnyInputs &&
       std::cmp_not_equal(definition->input_count, specs.size()))) {
    return absl::InvalidArgumentError(absl::StrCat(
        op.name, " has no built-in kernel for ", specs.size(), " inputs"));
  }
  PARDEV_ASSIGN_OR_RETURN(TensorSpecs outputs,
                          definition->shape_function(op.attributes, specs));
  const bool copies = definition->forwards_input && outputs[0] == specs[0];
  if (copies && !IsData(specs[0].dtype)) {
    return absl::InvalidArgumentError(
        absl::StrCat("no kernel copies ", DTypeName(specs[0].dtype)));
  }
  return Writer{&KernelOf(call, copies ? *FindBuiltinOp("Cast") : *definition),
                std::move(outputs)};
}

// A variable and its slots, ready to be updated.
struct Group {
  KernelInput gradient;
  absl::InlinedVector<Variable::WriteAccess, 3> accesses;
};

absl::StatusOr<Group> AcquireGroup(const OpCall& call, size_t first,
                                   size_t size) {
  PARDEV_ASSIGN_OR_RETURN(const KernelInput gradient, ValueInput(call, first));
  PARDEV_RETURN_IF_ERROR(CheckFloat(gradient.spec().dtype));
  Group group = {gradient};
  for (size_t i = first + 1; i < first + size; ++i) {
    if (std::count(&call.inputs[first], &call.inputs[i], call.inputs[i]) > 0) {
      return absl::InvalidArgumentError("a variable cannot be its own slot");
    }
    PARDEV_ASSIGN_OR_RETURN(const Variable* variable, VariableInput(call, i));
    PARDEV_ASSIGN_OR_RETURN(Variable::WriteAccess access,
                            variable->AcquireFor(gradient.spec()));
    group.accesses.push_back(std::move(access));
  }
  return group;
}

absl::Status UpdateGroup(const OpCall& call, const Group& group,
                         const KernelInput& plan_row) {
  KernelInputs inputs = {plan_row, group.gradient};
  KernelOutputs outputs;
  std::array<std::unique_lock<std::mutex>, 3> locks;
  for (const Variable::WriteAccess& access : group.accesses) {
    locks[outputs.size()] = std::unique_lock(access.mutex());
    PARDEV_ASSIGN_OR_RETURN(const KernelOutput memory, access.Memory());
    inputs.emplace_back(memory.spec(), memory.size(), memory.data());
    outputs.push_back(memory);
  }
  return call.device.Launch(call.kernel, {call.attributes, inputs, outputs,
                                          call.device, call.replica});
}

// The variable at `index`, if it would accept the input after it.
absl::StatusOr<const Variable*> Assignee(const OpCall& call, size_t index) {
  PARDEV_ASSIGN_OR_RETURN(const Variable* variable, VariableInput(call, index));
  PARDEV_ASSIGN_OR_RETURN(const KernelInput value, ValueInput(call, index + 1));
  PARDEV_RETURN_IF_ERROR(variable->CheckAssignable(value.spec()));
  return variable;
}

// These two take the inputs from `first` on as pairs of a variable and a value.
absl::Status CheckPairs(const OpCall& call, size_t first) {
  if ((call.inputs.size() - first) % 2 != 0) {
    return absl::InvalidArgumentError("the last variable has no value");
  }
  for (size_t i = first; i < call.inputs.size(); i += 2) {
    if (const absl::Status status = Assignee(call, i).status(); !status.ok()) {
      return WithContext(status, absl::StrCat("variable ", (i - first) / 2));
    }
  }
  return absl::OkStatus();
}

absl::Status AssignPairs(const OpCall& call, size_t first) {
  for (size_t i = first; i < call.inputs.size(); i += 2) {
    PARDEV_RETURN_IF_ERROR(
        Variable::From(call.inputs[i])->Assign(call.inputs[i + 1]));
  }
  return absl::OkStatus();
}

absl::Status MeetPeers(const OpCall& call) {
  return call.replica != nullptr ? call.replica->Barrier() : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensors> Empty(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(TensorSpec spec, ParseSpec(call.attributes));
  PARDEV_ASSIGN_OR_RETURN(Tensor buffer,
                          DenseTensor::Create(call.device, std::move(spec)));
  return Tensors{std::move(buffer)};
}

absl::StatusOr<Tensors> Slice(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(Part part, ParsePart(call));
  return Tensors{DenseTensor::Slice(call.device, call.inputs[0], part.offset,
                                    part.size, std::move(part.spec.shape))};
}

absl::StatusOr<Tensors> Copy(const OpCall& call) {
  PARDEV_RETURN_IF_ERROR(CheckIsValue(call.inputs[0]));
  PARDEV_ASSIGN_OR_RETURN(Tensor copy, call.device.Clone(call.inputs[0]));
  return Tensors{std::move(copy)};
}

absl::StatusOr<Tensors> Write(const OpCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const Part part, ParsePart(call));
  const Attribute* attribute = call.attributes.Find("op");
  const Op* op = attribute != nullptr
                     ? std::any_cast<Op>(attribute->As<std::any>())
                     : nullptr;
  if (op == nullptr) return absl::InvalidArgumentError("\"op\" must be an Op");
  KernelInputs inputs;
  for (size_t i = 1; i < call.inputs.size(); ++i) {
    PARDEV_ASSIGN_OR_RETURN(const KernelInput input, ValueInput(call, i));
    inputs.push_back(input);
  }
  PARDEV_ASSIGN_OR_RETURN(Writer writer, FindWriter(call, *op, inputs));
  if (writer.outputs[0] != part.spec) {
    return absl::InvalidArgumentError(
        absl::StrCat("the value must be ", part.spec.ToString(), ", but is ",
                     writer.outputs[0].ToString()));
  }
  PARDEV_RETURN_IF_ERROR(DenseTensor::Of(call.inputs[0]).OrderUpdate());
  const Tensor view = DenseTensor::Slice(
      call.device, call.inputs[0], part.offset, part.size, part.spec.shape);
  KernelOutputs outputs = {DenseTensor::Of(view).AsOutput()};
  Tensors others;
  for (size_t i = 1; i < writer.outputs.size(); ++i) {
    PARDEV_ASSIGN_OR_RETURN(
        others.emplace_back(),
        DenseTensor::Create(call.device, std::move(writer.outputs[i])));
    outputs.push_back(DenseTensor::Of(others.back()).AsOutput());
  }
  PARDEV_RETURN_IF_ERROR(call.device.Launch(
      *writer.kernel,
      {op->attributes, inputs, outputs, call.device, call.replica}));
  return others;
}

absl::StatusOr<Tensors> Update(const OpCall& call) {
  constexpr size_t kFirstGroup = 3;
  if (call.inputs.size() < kFirstGroup) {
    return absl::InvalidArgumentError("the counters or the plan are missing");
  }
  PARDEV_ASSIGN_OR_RETURN(const Rule rule, ParseRule(call.attributes));
  PARDEV_ASSIGN_OR_RETURN(const Variable* counters, Assignee(call, 0));
  PARDEV_ASSIGN_OR_RETURN(const KernelInput plan, ValueInput(call, 2));
  PARDEV_ASSIGN_OR_RETURN(
      const Shape indices,
      ParseIndices(call.attributes, plan.size() / kPlanColumns));
  const size_t group_size = 2 + rule.slots;
  const size_t first_pair = kFirstGroup + (indices.size() * group_size);
  if (plan.spec().dtype != DType::kFloat64 || call.inputs.size() < first_pair) {
    return absl::InvalidArgumentError(
        "the inputs must be a float64 plan, and a group for each index");
  }
  PARDEV_RETURN_IF_ERROR(CheckPairs(call, first_pair));
  std::vector<Group> groups;
  groups.reserve(indices.size());
  for (const int64_t index : indices) {
    absl::StatusOr<Group> group = AcquireGroup(
        call, kFirstGroup + (groups.size() * group_size), group_size);
    if (!group.ok()) {
      return WithContext(group.status(), absl::StrCat("variable ", index));
    }
    groups.push_back(*std::move(group));
  }
  const TensorSpec row = {DType::kFloat64, {kPlanColumns}};
  PARDEV_RETURN_IF_ERROR(MeetPeers(call));
  for (size_t i = 0; i < groups.size(); ++i) {
    PARDEV_RETURN_IF_ERROR(
        UpdateGroup(call, groups[i],
                    {row, kPlanColumns,
                     plan.data<double>() + (indices[i] * kPlanColumns)}));
  }
  PARDEV_RETURN_IF_ERROR(counters->Assign(call.inputs[1]));
  PARDEV_RETURN_IF_ERROR(AssignPairs(call, first_pair));
  return Tensors();
}

absl::StatusOr<Tensors> Assign(const OpCall& call) {
  PARDEV_RETURN_IF_ERROR(CheckPairs(call, 0));
  PARDEV_RETURN_IF_ERROR(MeetPeers(call));
  PARDEV_RETURN_IF_ERROR(AssignPairs(call, 0));
  return Tensors();
}

}  // namespace pardev::internal::training::handlers
