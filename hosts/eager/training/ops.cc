#include "hosts/eager/training/ops.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/shape_functions.h"
#include "hosts/eager/training/arguments.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal::training {
namespace {

using shapes::Inputs;
using shapes::Result;

// INVALID_ARGUMENT unless the inputs are `expected`, or all but the last
// `optional` of them.
absl::Status Expect(Inputs inputs, Inputs expected, size_t optional = 0) {
  if (inputs.size() > expected.size() ||
      inputs.size() + optional < expected.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the number of inputs must be ", expected.size(),
                     ", but is ", inputs.size()));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] == expected[i]) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("input ", i, " must be ", expected[i].ToString(),
                     ", but is ", inputs[i].ToString()));
  }
  return absl::OkStatus();
}

// The input at `index`, which holds floats along at least `axes` axes.
absl::StatusOr<TensorSpec> Floats(Inputs inputs, size_t index, size_t axes) {
  if (index >= inputs.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("input ", index, " is missing"));
  }
  PARDEV_RETURN_IF_ERROR(CheckFloat(inputs[index].dtype));
  if (inputs[index].shape.size() >= axes) return inputs[index];
  return absl::InvalidArgumentError(
      absl::StrCat("input ", index, " must have at least ", axes,
                   " dimensions, but is ", inputs[index].ToString()));
}

TensorSpec PerFeature(const TensorSpec& x) {
  return {x.dtype, {x.shape.back()}};
}

TensorSpec MomentsOf(const TensorSpec& x) {
  return {DType::kFloat64, {(2 * x.shape.back()) + 1}};
}

Result Fingerprint(const Attributes& /*attributes*/, Inputs /*inputs*/) {
  return TensorSpecs{{DType::kUint64}};
}

Result SumOfSquares(const Attributes& /*attributes*/, Inputs inputs) {
  for (const TensorSpec& x : inputs) {
    PARDEV_RETURN_IF_ERROR(CheckFloat(x.dtype));
  }
  return TensorSpecs{{DType::kFloat64}};
}

Result Plan(const Attributes& attributes, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec counters, Floats(inputs, 0, 1));
  const int64_t variables =
      std::max<int64_t>(0, counters.shape[0] - kFirstUpdateCount);
  PARDEV_RETURN_IF_ERROR(Expect(
      inputs,
      {{DType::kFloat64, {kFirstUpdateCount + variables}}, {DType::kFloat64}}));
  PARDEV_RETURN_IF_ERROR(ParsePlan(attributes, variables).status());
  return TensorSpecs{counters, {DType::kFloat64, {variables, kPlanColumns}}};
}

Result Updated(const Attributes& attributes, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const Rule rule, ParseRule(attributes));
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec weights, Floats(inputs, 2, 0));
  const TensorSpec expected[] = {
      {DType::kFloat64, {kPlanColumns}}, weights, weights, weights, weights};
  PARDEV_RETURN_IF_ERROR(Expect(inputs, Inputs(expected, 3 + rule.slots)));
  return TensorSpecs(1 + rule.slots, weights);
}

Result Dropout(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(CheckFloat(inputs[0].dtype));
  PARDEV_RETURN_IF_ERROR(ParseDropout(attributes, inputs[0]).status());
  return TensorSpecs{inputs[0]};
}

Result Moments(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec x, Floats(inputs, 0, 2));
  PARDEV_RETURN_IF_ERROR(Expect(inputs, {x, x, PerFeature(x)}, 1));
  return TensorSpecs{MomentsOf(x)};
}

Result Statistics(const Attributes& attributes, Inputs inputs) {
  PARDEV_RETURN_IF_ERROR(ParseSmoothing(attributes).status());
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec mean, Floats(inputs, 1, 1));
  const TensorSpec each = PerFeature(mean);
  PARDEV_RETURN_IF_ERROR(
      Expect(inputs, {MomentsOf(mean), each, each, each}, 1));
  return TensorSpecs(4, each);
}

Result Standardize(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec x, Floats(inputs, 0, 2));
  PARDEV_RETURN_IF_ERROR(Expect(inputs, {x, PerFeature(x), PerFeature(x)}));
  return TensorSpecs{x};
}

Result StandardizeGrad(const Attributes& /*attributes*/, Inputs inputs) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec x, Floats(inputs, 0, 2));
  PARDEV_RETURN_IF_ERROR(Expect(inputs, {x, x, PerFeature(x), MomentsOf(x)}));
  return TensorSpecs{x};
}

bool Always(const Attributes& /*attributes*/) { return true; }

}  // namespace

std::vector<std::pair<std::string_view, OpDefinition>> Definitions() {
  using Names = std::initializer_list<absl::string_view>;
  constexpr int kAny = OpDefinition::kAnyInputs;
  std::vector<std::pair<std::string_view, OpDefinition>> all;
  const auto add = [&all](std::string_view name, int input_count,
                          Names attributes = {}) -> OpDefinition& {
    OpDefinition& definition = all.emplace_back(name, OpDefinition()).second;
    definition.input_count = input_count;
    definition.attributes = attributes;
    return definition;
  };
  const Names rule = {"slots",   "rate",  "beta1", "beta2",
                      "epsilon", "decay", "shrink"};

  add("pardev.Empty", 0, {"dtype", "shape"}).handler = handlers::Empty;
  add("pardev.Slice", 1, {"offset", "shape"}).handler = handlers::Slice;
  add("pardev.Write", kAny, {"offset", "shape", "op"}).handler =
      handlers::Write;
  add("pardev.FillBeside", 1, {"dtype", "shape", "value"}).shape_function =
      shapes::Fill;
  add("pardev.Copy", 1).handler = handlers::Copy;
  add("pardev.Fingerprint", kAny).shape_function = Fingerprint;

  add("pardev.SumOfSquares", kAny).shape_function = SumOfSquares;
  add("pardev.Plan", 2, {"indices", "scale", "max_norm", "beta1", "beta2"})
      .shape_function = Plan;
  add("pardev.Updated", kAny, rule).shape_function = Updated;
  OpDefinition& update = add("pardev.Update", kAny, rule);
  update.attributes.emplace_back("indices");
  update.handler = handlers::Update;
  update.is_collective = Always;
  OpDefinition& assign = add("pardev.Assign", kAny);
  assign.handler = handlers::Assign;
  assign.is_collective = Always;

  add("pardev.Dropout", 1, {"rate", "seed", "step", "layer", "first_example"})
      .shape_function = Dropout;
  add("pardev.Moments", kAny).shape_function = Moments;
  add("pardev.Statistics", kAny, {"momentum", "epsilon"}).shape_function =
      Statistics;
  add("pardev.Standardize", 3).shape_function = Standardize;
  add("pardev.StandardizeGrad", 4).shape_function = StandardizeGrad;
  return all;
}

}  // namespace pardev::internal::training
