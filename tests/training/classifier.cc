#include "tests/training/classifier.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "gtest/gtest.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/training/drift.h"
#include "pardev/training/gradient_accumulator.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/random.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

constexpr int64_t kFeatures = 5;
constexpr int64_t kHidden = 8;
constexpr int64_t kClasses = 3;

Tensor Pattern(Device& device, int64_t first, const Shape& shape, DType dtype) {
  Values values(Must(ElementCount(shape)));
  for (int64_t i = first; double& value : values) {
    value = (static_cast<double>(((i * i * 37) + (i * 11)) % 257) / 128) - 1;
    ++i;
  }
  return Must(ops::Cast(device, Must(MakeTensor<double>(device, values, shape)),
                        dtype));
}

Tensor Read(Executor& executor, const Tensor& variable) {
  return Must(ops::ReadVariable(executor, variable));
}

}  // namespace

Classifier::Classifier(ParallelDevice& device, const Recipe& recipe)
    : device_(device),
      recipe_(recipe),
      norm_(Must(BatchNorm::Create(device, kHidden, {.dtype = recipe.dtype}))) {
  const auto variable = [&](int64_t first, const Shape& shape) {
    return Must(
        ops::MakeVariable(device, Pattern(device, first, shape, recipe.dtype)));
  };
  first_ = variable(0, {kFeatures, kHidden});
  second_ = variable(40, {kHidden, kClasses});
  bias_ = variable(64, {kClasses});
  gain_ = variable(67, {kClasses});
  optimizer_ = Must(FusedOptimizer::Create(
      device, {first_, norm_.scale(), norm_.offset(), second_, bias_, gain_},
      recipe.optimizer));
}

Tensors Classifier::variables() const {
  Tensors all(optimizer_->variables().begin(), optimizer_->variables().end());
  all.insert(all.end(), {norm_.running_mean(), norm_.running_variance()});
  return all;
}

// Without a step, it evaluates.
absl::StatusOr<Tensor> Classifier::Logits(Executor& executor, const Tensor& x,
                                          std::optional<int64_t> step,
                                          int64_t first_example) const {
  Tensor y = Must(ops::MatMul(executor, x, Read(executor, first_)));
  if (recipe_.normalizes) {
    PARDEV_ASSIGN_OR_RETURN(y, step ? norm_.Train(executor, y) : norm_.Evaluate(executor, y));
  }
  y = Must(ops::Tanh(executor, y));
  if (step) {
    y = Must(Dropout(executor, y, first_example,
                     {.rate = recipe_.dropout, .seed = 5, .step = *step}));
  }
  y = Must(ops::MatMul(executor, y, Read(executor, second_)));
  y = Must(ops::Add(executor, y, Read(executor, bias_)));
  if (step.value_or(0) % 3 != 1) return y;
  return Must(ops::Mul(executor, y, Read(executor, gain_)));
}

absl::StatusOr<Tensor> Classifier::Losses(Replica& replica, GradientTape& tape,
                                          int64_t step, Shard examples) const {
  EXPECT_OK(tape.Watch(optimizer_->variables()));
  const Tensor x = Pattern(replica.device(),
                           (100 * (step + 1)) + (examples.begin * kFeatures),
                           {examples.size, kFeatures}, recipe_.dtype);
  std::vector<int64_t> labels(examples.size);
  for (int64_t i = examples.begin; int64_t& label : labels) {
    label = (step + (i * i)) % kClasses;
    ++i;
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensor logits,
                          Logits(tape, x, step, examples.begin));
  return Must(ops::SparseSoftmaxCrossEntropy(
                  tape, logits,
                  Must(MakeTensor<int64_t>(replica.device(), labels))))
      .loss;
}

absl::Status Classifier::Step(Replica& replica, int64_t step) {
  const Shard shard =
      ShardOf(step % 5 == 4 ? 5 : 13, replica.rank(), replica.size());
  const double scale = Must(recipe_.schedule.At(step));
  if (!recipe_.micro_batches) {
    GradientTape tape(replica);
    PARDEV_ASSIGN_OR_RETURN(const Tensor losses,
                            Losses(replica, tape, step, shard));
    return optimizer_->Minimize(replica, tape, losses, scale);
  }
  GradientAccumulator accumulator(replica, *optimizer_);
  const int parts = *recipe_.micro_batches + replica.rank();
  for (int i = 0; i < parts; ++i) {
    Shard part = ShardOf(shard.size, i, parts);
    part.begin += shard.begin;
    GradientTape tape(replica);
    PARDEV_ASSIGN_OR_RETURN(const Tensor losses,
                            Losses(replica, tape, step, part));
    // The two ways to end a step may be mixed.
    if (i + 1 == parts && (step & (1 << replica.rank())) == 0) {
      return accumulator.AddAndApply(tape, losses, scale);
    }
    PARDEV_RETURN_IF_ERROR(accumulator.Add(tape, losses));
  }
  return accumulator.Apply(scale);
}

absl::Status Classifier::Train(int64_t first_step, int64_t end_step,
                               const CallOptions& options) {
  const auto train = [&](Replica& replica) {
    for (int64_t step = first_step; step < end_step; ++step) {
      PARDEV_RETURN_IF_ERROR(Step(replica, step));
    }
    return absl::OkStatus();
  };
  return device_.Run(train, options);
}

Values Classifier::Results() {
  Tensors tensors;
  for (const Tensor& variable : variables()) {
    tensors.push_back(Read(device_, variable));
  }
  tensors.push_back(
      Must(Logits(device_, Pattern(device_, 7, {2, kFeatures}, recipe_.dtype),
                  std::nullopt, 0)));
  Values results;
  for (const Tensor& tensor : tensors) {
    const Values part =
        ComponentsOf(device_, Must(ops::Cast(device_, tensor, DType::kFloat64)))
            .back();
    results.insert(results.end(), part.begin(), part.end());
  }
  return results;
}

Values TrainedResults(ParallelDevice& device, const Recipe& recipe) {
  Classifier classifier(device, recipe);
  EXPECT_OK(classifier.Train(0, 20));
  for (const Tensors& variables :
       {classifier.variables(), classifier.optimizer().ReplicatedState()}) {
    EXPECT_EQ(Must(FindDrift(device, variables)).ranks, std::vector<int>());
  }
  return classifier.Results();
}

double Distance(absl::Span<const double> a, absl::Span<const double> b) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (a.size() != b.size()) return kInfinity;
  double distance = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isnan(a[i] - b[i])) return kInfinity;
    distance = std::max(distance, std::abs(a[i] - b[i]));
  }
  return distance;
}

}  // namespace pardev::testing
