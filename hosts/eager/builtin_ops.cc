#include "hosts/eager/builtin_ops.h"

#include <cstddef>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/cuda/gpu_support.h"
#include "hosts/eager/handlers.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/shape_functions.h"
#include "hosts/eager/training/ops.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal {
namespace {

// Enough to spread the table's few names, at a fraction of std::hash's cost.
struct NameHash {
  size_t operator()(std::string_view name) const {
    return name.empty()
               ? 0
               : (((name.size() * 31) + name.front()) * 31) + name.back();
  }
};

using OpTable = std::unordered_map<std::string_view, OpDefinition, NameHash>;
using Names = std::vector<absl::string_view>;

OpDefinition Computed(int input_count, ShapeFunction shape_function,
                      Names attributes = {}) {
  return {.input_count = input_count,
          .shape_function = std::move(shape_function),
          .attributes = std::move(attributes)};
}

OpDefinition Forwarding(OpDefinition definition) {
  definition.forwards_input = true;
  return definition;
}

OpDefinition Elementwise(OpDefinition definition) {
  definition.elementwise = true;
  return definition;
}

OpDefinition Handled(int input_count, decltype(OpDefinition::handler) handler,
                     Names attributes = {}) {
  return {.input_count = input_count,
          .attributes = std::move(attributes),
          .handler = handler};
}

OpTable MakeTable() {
  constexpr int kAny = OpDefinition::kAnyInputs;
  const Names axes = {"axes", "keep_dims"};
  OpTable table;
  for (const char* name : {"Add", "Sub", "Mul", "Div"}) {
    table[name] = Elementwise(Computed(2, shapes::Arithmetic));
  }
  for (const char* name : {"Neg", "Square", "Relu"}) {
    table[name] = Elementwise(Computed(1, shapes::Unary));
  }
  for (const char* name : {"Sqrt", "Exp", "Log", "Tanh"}) {
    table[name] = Computed(1, shapes::FloatUnary);
  }
  table["Equal"] = Computed(2, shapes::Equal);
  table["ReluGrad"] = Elementwise(Computed(2, shapes::ReluGrad));
  table["Cast"] = Forwarding(Computed(1, shapes::Cast, {"dtype"}));
  table["MatMul"] = Computed(2, shapes::MatMul, {"transpose_a", "transpose_b"});
  table["Sum"] = Computed(1, shapes::Sum, axes);
  table["Mean"] = Computed(1, shapes::Mean, axes);
  table["SumLike"] = Forwarding(Computed(2, shapes::SumLike));
  table["SumGrad"] = Computed(2, shapes::SumGrad, axes);
  table["MeanGrad"] = Computed(2, shapes::MeanGrad, axes);
  table["ArgMax"] = Computed(1, shapes::ArgMax, {"axis"});
  table["Fill"] = Computed(0, shapes::Fill, {"dtype", "shape", "value"});
  table["ZerosLike"] = Computed(1, shapes::Like);
  table["OnesLike"] = Computed(1, shapes::Like);
  table["RandomUniform"] = Computed(
      0, shapes::RandomUniform,
      {"dtype", "shape", "seed", "stream", "offset", "minval", "maxval"});
  table["Gather"] = Computed(2, shapes::Gather);
  table["GatherGrad"] = Computed(3, shapes::GatherGrad);
  table["SparseSoftmaxCrossEntropy"] = Computed(2, shapes::CrossEntropy);

  table["Identity"] = Handled(1, handlers::Identity);
  table["Alias"] = Handled(1, handlers::Alias);
  table["Reshape"] = Handled(1, handlers::Reshape, {"shape"});
  table["ReshapeLike"] = Handled(2, handlers::ReshapeLike);
  table["Size"] = Handled(1, handlers::Size);
  table["Assert"] = Handled(1, handlers::Assert, {"message"});
  table["CollectiveReduce"] = Handled(
      1, handlers::CollectiveReduce,
      {"merge_op", "final_op", "group_size", "group_key", "instance_key"});

  table["VarHandleOp"] =
      Handled(kAny, handlers::MakeVariable, {"dtype", "shape"});
  table["ReadVariableOp"] = Handled(1, handlers::ReadVariable);
  table["AssignVariableOp"] = Handled(2, handlers::AssignVariable);
  table["AssignAddVariableOp"] = Handled(2, handlers::AssignAddVariable);
  table["DestroyResourceOp"] = Handled(1, handlers::DestroyVariable);
  table["ApplyMomentum"] =
      Handled(kAny, handlers::ApplyMomentum,
              {"learning_rate", "momentum", "synchronized"});
  table["ApplyMomentum"].is_collective = [](const Attributes& attributes) {
    return attributes.GetOr("synchronized", false).value_or(true);
  };
  table.at("CollectiveReduce").is_collective = [](const Attributes&) {
    return true;
  };
  for (auto& entry : training::Definitions()) table.insert(std::move(entry));

  for (auto& [name, kernel] : cpu::Kernels()) {
    table.at(name).kernels[static_cast<size_t>(DeviceType::kCpu)] = kernel;
  }
  for (auto& [name, kernel] : gpu::Kernels()) {
    table.at(name).kernels[static_cast<size_t>(DeviceType::kGpu)] = kernel;
  }
  table.at("pardev.FillBeside").kernels = table.at("Fill").kernels;
  return table;
}

const OpTable& Table() {
  static const OpTable& table = *new OpTable(MakeTable());
  return table;
}

}  // namespace

const OpDefinition* FindBuiltinOp(absl::string_view name) {
  const OpTable& table = Table();
  const auto found = table.find({name.data(), name.size()});
  return found == table.end() ? nullptr : &found->second;
}

std::vector<absl::string_view> BuiltinOpNames() {
  std::vector<absl::string_view> names;
  for (const auto& [name, definition] : Table()) {
    names.emplace_back(name.data(), name.size());
  }
  return names;
}

}  // namespace pardev::internal
