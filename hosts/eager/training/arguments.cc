#include "hosts/eager/training/arguments.h"

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal::training {
namespace {

absl::Status ReadNumbers(
    const Attributes& attributes,
    std::initializer_list<std::pair<absl::string_view, double*>> numbers) {
  for (const auto& [name, number] : numbers) {
    PARDEV_ASSIGN_OR_RETURN(*number, attributes.Get<double>(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadUpTo(const Attributes& attributes,
                                 absl::string_view name, int64_t most) {
  PARDEV_ASSIGN_OR_RETURN(const int64_t value, attributes.Get<int64_t>(name));
  if (value >= 0 && value <= most) return value;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be from 0 to ", most, ", but is ", value));
}

}  // namespace

absl::StatusOr<Rule> ParseRule(const Attributes& attributes) {
  Rule rule = {};
  PARDEV_ASSIGN_OR_RETURN(rule.slots, ReadUpTo(attributes, "slots", 2));
  PARDEV_RETURN_IF_ERROR(ReadNumbers(attributes, {{"rate", &rule.rate},
                                                  {"beta1", &rule.beta1},
                                                  {"beta2", &rule.beta2},
                                                  {"epsilon", &rule.epsilon},
                                                  {"decay", &rule.decay},
                                                  {"shrink", &rule.shrink}}));
  return rule;
}

absl::StatusOr<Shape> ParseIndices(const Attributes& attributes,
                                   int64_t variables) {
  PARDEV_ASSIGN_OR_RETURN(Shape indices, attributes.Get<Shape>("indices"));
  int64_t previous = -1;
  for (const int64_t index : indices) {
    if (index <= previous || index >= variables) {
      return absl::InvalidArgumentError(
          absl::StrCat("the indices must ascend from 0 to below ", variables,
                       ", but are ", ShapeString(indices)));
    }
    previous = index;
  }
  return indices;
}

absl::StatusOr<std::vector<PlanRun>> ParsePlan(const Attributes& attributes,
                                               int64_t variables) {
  PARDEV_ASSIGN_OR_RETURN(const Shape indices,
                          ParseIndices(attributes, variables));
  PlanRun run = {.present = !indices.empty() && indices[0] == 0};
  PARDEV_RETURN_IF_ERROR(ReadNumbers(attributes, {{"scale", &run.scale},
                                                  {"max_norm", &run.max_norm},
                                                  {"beta1", &run.beta1},
                                                  {"beta2", &run.beta2}}));
  std::vector<PlanRun> runs;
  const int64_t* next = indices.begin();
  for (int64_t index = 0; index < variables; ++index) {
    const bool present = next != indices.end() && *next == index;
    if (present) ++next;
    if (present != run.present) {
      runs.push_back(run);
      run.first += std::exchange(run.count, 0);
      run.present = present;
    }
    ++run.count;
  }
  ++run.count;
  runs.push_back(run);
  return runs;
}

absl::StatusOr<DropoutKey> ParseDropout(const Attributes& attributes,
                                        const TensorSpec& x) {
  constexpr int64_t kMost = int64_t{1} << 32;
  DropoutKey key = {};
  PARDEV_ASSIGN_OR_RETURN(key.rate, attributes.Get<double>("rate"));
  if (!(key.rate >= 0 && key.rate < 1)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the rate must be at least 0 and below 1, but is ", key.rate));
  }
  if (x.shape.empty() || x.shape[0] > kMost ||
      ElementCount(absl::MakeSpan(x.shape).subspan(1)).value_or(0) > kMost) {
    return absl::InvalidArgumentError(
        absl::StrCat("the input must have a row for each example, at most 2^32 "
                     "rows of at most 2^32 elements, but is ",
                     x.ToString()));
  }
  PARDEV_ASSIGN_OR_RETURN(key.seed, attributes.Get<int64_t>("seed"));
  PARDEV_ASSIGN_OR_RETURN(
      key.step,
      ReadUpTo(attributes, "step", (int64_t{1} << DropoutKey::kStepBits) - 1));
  PARDEV_ASSIGN_OR_RETURN(
      key.layer,
      ReadUpTo(attributes, "layer", (1 << DropoutKey::kLayerBits) - 1));
  PARDEV_ASSIGN_OR_RETURN(
      key.first_example,
      ReadUpTo(attributes, "first_example", kMost - x.shape[0]));
  return key;
}

absl::StatusOr<Smoothing> ParseSmoothing(const Attributes& attributes) {
  Smoothing smoothing = {};
  PARDEV_RETURN_IF_ERROR(ReadNumbers(
      attributes,
      {{"momentum", &smoothing.momentum}, {"epsilon", &smoothing.epsilon}}));
  return smoothing;
}

}  // namespace pardev::internal::training
