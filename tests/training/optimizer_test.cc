#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/training/batch_norm.h"
#include "pardev/training/drift.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_accumulator.h"
#include "pardev/training/gradient_registry.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/schedule.h"
#include "tests/support/status_matchers.h"
#include "tests/training/classifier.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

#include "tests/training/pytorch_reference.inc"

using ::testing::Each;
using Decay = Schedule::Decay;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

constexpr OptimizerOptions kAdamW = {.kind = OptimizerKind::kAdamW,
                                     .learning_rate = 0.05,
                                     .beta1 = 0.8,
                                     .beta2 = 0.99,
                                     .weight_decay = 0.1,
                                     .max_gradient_norm = 0.5};

// Runs each test with a whole and with a sharded state.
class OptimizerTest : public TrainingTest,
                      public ::testing::WithParamInterface<bool> {
 protected:
  static OptimizerOptions Options(OptimizerOptions options) {
    options.sharded = GetParam();
    return options;
  }

  void Start(int size, const PerReplica& values,
             const OptimizerOptions& options) {
    device_ = &Parallel(size);
    variables_.clear();
    for (const Values& each : values) {
      variables_.push_back(NewVariable(*device_, each));
    }
    optimizer_ =
        Must(FusedOptimizer::Create(*device_, variables_, Options(options)));
  }

  // A step on the losses `x[rank] * w`, where w is the last variable. A replica
  // without an `x` has a loss that does not use it.
  absl::Status Step(const std::vector<std::optional<Values>>& x,
                    std::optional<int64_t> examples = std::nullopt) {
    return device_->Run([&](Replica& replica) {
      GradientTape tape(replica);
      PARDEV_RETURN_IF_ERROR(tape.Watch(variables_));
      const std::optional<Values>& own = x[replica.rank()];
      const Tensor w = Must(ops::ReadVariable(tape, variables_.back()));
      const Tensor losses =
          own ? Must(ops::Mul(tape, w, Vector(*own))) : Vector({5});
      return GradientAccumulator(replica, *optimizer_)
          .AddAndApply(tape, losses, 1, examples);
    });
  }

  PerReplica Weights(size_t i = 0) {
    return ReadComponents(*device_, variables_[i]);
  }
  OptimizerReport Report() { return Must(optimizer_->Report(*device_)); }

  void ExpectPyTorch(Recipe recipe, absl::Span<const double> in_float32,
                     absl::Span<const double> in_float64) {
    recipe.optimizer = Options(recipe.optimizer);
    for (const int size : {1, 3}) {
      recipe.dtype = DType::kFloat32;
      EXPECT_LT(Distance(TrainedResults(Parallel(size), recipe), in_float32),
                1e-5);
      recipe.dtype = DType::kFloat64;
      EXPECT_LT(Distance(TrainedResults(Parallel(size), recipe), in_float64),
                1e-13);
    }
  }

  ParallelDevice* device_ = nullptr;
  Tensors variables_;
  std::unique_ptr<FusedOptimizer> optimizer_;
};

INSTANTIATE_TEST_SUITE_P(State, OptimizerTest, ::testing::Bool(),
                         [](const auto& test) {
                           return test.param ? "Sharded" : "Whole";
                         });

TEST_P(OptimizerTest, SgdAgreesWithPyTorch) {
  ExpectPyTorch({{.learning_rate = 0.1}}, kSgd32, kSgd64);
  ExpectPyTorch({{.learning_rate = 0.1,
                  .momentum = 0.9,
                  .weight_decay = 0.01,
                  .max_gradient_norm = 0.5}},
                kMomentum32, kMomentum64);
}

TEST_P(OptimizerTest, AdamAgreesWithPyTorch) {
  ExpectPyTorch({{.kind = OptimizerKind::kAdam,
                  .learning_rate = 0.02,
                  .weight_decay = 0.01}},
                kAdam32, kAdam64);
}

TEST_P(OptimizerTest, AdamWOnAScheduleAgreesWithPyTorch) {
  ExpectPyTorch({kAdamW, {4, Decay::kCosine, 16, 0.1}}, kAdamW32, kAdamW64);
}

TEST_P(OptimizerTest, AnyDeviceCountGivesTheResultOfOneAndRepeatsIt) {
  for (const auto& [dtype, rounding] :
       {std::pair(DType::kFloat32, 1e-5), std::pair(DType::kFloat64, 1e-13)}) {
    Recipe recipe = {Options(kAdamW), {}, dtype};
    const Values without_dropout = TrainedResults(Parallel(1), recipe);
    recipe.dropout = 0.25;
    const Values one = TrainedResults(Parallel(1), recipe);
    EXPECT_GT(Distance(one, without_dropout), 0.01);
    for (const int size : {1, 2, 3, 7}) {
      recipe.optimizer.bucket_bytes = size == 2 ? 1 << 20 : 40 * size;
      const Values results = TrainedResults(Parallel(size), recipe);
      EXPECT_LT(Distance(results, one), rounding) << size;
      EXPECT_EQ(TrainedResults(Parallel(size), recipe), results) << size;
    }
  }
}

// The replicas add different numbers of them, so Add has no collective.
TEST_P(OptimizerTest, UnevenMicroBatchesGiveTheResultOfOneBatch) {
  Recipe recipe = {Options(kAdamW), {}, DType::kFloat64, 0.25, false};
  const Values whole = TrainedResults(Parallel(1), recipe);
  recipe.micro_batches = 3;
  for (const int size : {1, 3}) {
    EXPECT_LT(Distance(TrainedResults(Parallel(size), recipe), whole), 1e-13);
  }
}

TEST_P(OptimizerTest, WeighsGradientsByExampleCount) {
  Start(2, {{0}}, {.learning_rate = 1});
  ASSERT_OK(Step({Values{1, 2, 3}, Values{10}}));
  EXPECT_THAT(Weights(), Each(Values{-4}));
  Start(4, {{0}}, {.learning_rate = 1});
  ASSERT_OK(Step({Values{}, Values{2}, Values{4}, Values{}}));
  EXPECT_THAT(Weights(), Each(Values{-3}));
}

TEST_P(OptimizerTest, AVariableWithNoGradientAnywhereDoesNotDecay) {
  for (const OptimizerKind kind :
       {OptimizerKind::kSgd, OptimizerKind::kAdam, OptimizerKind::kAdamW}) {
    // Enough of them that their flags take two exchanges.
    Start(2, PerReplica(60, {1}),
          {.kind = kind, .learning_rate = 0.1, .weight_decay = 0.1});
    EXPECT_ERROR(Step({std::nullopt, std::nullopt}), kInvalidArgument,
                 "on the tape");
    ASSERT_OK(Step({Values{}, Values{}}));
    EXPECT_THAT(Weights(59), Each(Values{1}));
    ASSERT_OK(Step({std::nullopt, Values{1}}));
    for (int i = 0; i < 59; ++i) EXPECT_THAT(Weights(i), Each(Values{1}));
    EXPECT_LT(Weights(59)[0][0], 0.95);
    EXPECT_EQ(Report().skipped_steps, 0);
  }
}

TEST_P(OptimizerTest, AGradientMissingOnOneReplicaIsZeroThere) {
  Start(2, {{0}}, {.learning_rate = 1});
  ASSERT_OK(Step({Values{4}, std::nullopt}));
  EXPECT_THAT(Weights(), Each(Values{-2}));
}

TEST_P(OptimizerTest, ClipsAfterTheReduction) {
  Start(2, {{0, 0}}, {.learning_rate = 1, .max_gradient_norm = 1});
  ASSERT_OK(Step({Values{3, 4}, Values{-3, 0}}, 1));
  EXPECT_THAT(Weights(), Each(Values{0, -1}));
  EXPECT_EQ(Report().gradient_norm, 2);
}

TEST_P(OptimizerTest, ANonFiniteGradientOnOneReplicaSkipsTheStepOnAll) {
  const Values good = {1, 2, 3};
  Start(3, {good}, kAdamW);
  ASSERT_OK(Step({good, good, good}));
  ASSERT_OK(optimizer_->Apply(*device_, {Vector(good)}, 0.5));
  const PerReplica expected = Weights();

  Start(3, {good}, kAdamW);
  int culprit = 0;
  for (const double bad : {std::nan(""), kInfinity, -kInfinity}) {
    PerReplica x(3, good);
    x[culprit][2 - culprit] = bad;
    ASSERT_OK(Step({x[0], x[1], x[2]}));
    ASSERT_OK(optimizer_->Apply(*device_, {PackVectors(*device_, x)}));
    EXPECT_EQ(Report().skipped_steps, 2 * ++culprit);
    EXPECT_EQ(Report().gradient_norm, kInfinity);
    EXPECT_THAT(Weights(), Each(good));
  }
  ASSERT_OK(Step({good, good, good}));
  ASSERT_OK(optimizer_->Apply(*device_, {Vector(good)}, 0.5));
  EXPECT_EQ(Weights(), expected);
  EXPECT_EQ(Report().steps, 8);
  EXPECT_DOUBLE_EQ(Report().gradient_norm, std::sqrt(14));
}

TEST_P(OptimizerTest, RunningStatisticsMoveOnlyWithAStepThatApplies) {
  ParallelDevice& device = Parallel(2);
  const BatchNorm norm = Must(BatchNorm::Create(
      device, 1, {.dtype = DType::kFloat64, .momentum = 0.5}));
  const auto optimizer = Must(FusedOptimizer::Create(
      device, {norm.scale(), norm.offset()}, Options(kAdamW)));
  // Two micro-batches, <3, 5> and <7, 9>. `ending` decides how rank 1 goes on.
  enum Ending : uint8_t { kStep, kSkip, kFail, kDropTapes };
  const auto step = [&](Ending ending) {
    return device.Run([&](Replica& replica) -> absl::Status {
      const Ending own = replica.rank() == 1 ? ending : kStep;
      GradientAccumulator accumulator(replica, *optimizer);
      for (const double first : {3, 7}) {
        GradientTape tape(replica);
        PARDEV_RETURN_IF_ERROR(tape.Watch(optimizer->variables()));
        Tensor x = Vector({first + (2 * replica.rank())});
        x = Must(ops::Reshape(replica, x, {1, 1}));
        PARDEV_ASSIGN_OR_RETURN(x, norm.Train(tape, x));
        x = Must(ops::Mul(tape, x, Vector({own == kSkip ? kInfinity : 1})));
        if (own != kDropTapes) PARDEV_RETURN_IF_ERROR(accumulator.Add(tape, x));
      }
      return own == kFail ? absl::AbortedError("late") : accumulator.Apply();
    });
  };
  const auto expect_running = [&](double mean, double variance) {
    EXPECT_THAT(ReadComponents(device, norm.running_mean()),
                Each(Values{mean}));
    EXPECT_THAT(ReadComponents(device, norm.running_variance()),
                Each(Values{variance}));
  };
  ASSERT_OK(step(kSkip));
  EXPECT_EQ(Must(optimizer->Report(device)).skipped_steps, 1);
  expect_running(0, 1);
  EXPECT_ERROR(step(kFail), kAborted, "late");
  expect_running(0, 1);
  EXPECT_TRUE(absl::IsInvalidArgument(step(kDropTapes)));
  expect_running(0, 1);
  ASSERT_OK(step(kStep));
  expect_running(5, 1.75);
}

TEST_P(OptimizerTest, AStepThatOneReplicaCannotWriteAppliesOnNone) {
  Start(2, {{1}}, {.learning_rate = 1, .momentum = 0.5});
  ASSERT_OK(
      ops::DestroyVariable(context(), Must(device_->Unpack(variables_[0]))[1]));
  EXPECT_ERROR(optimizer_->Apply(*device_, {Vector({1})}), kNotFound,
               "destroyed");
  const Tensor survivor = Must(device_->Unpack(variables_[0]))[0];
  EXPECT_EQ(ValuesOf(Must(ops::ReadVariable(context(), survivor))), Values{1});
  const OptimizerState state = Must(optimizer_->ExportState(*device_));
  EXPECT_EQ(state.steps, 0);
  EXPECT_EQ(ValuesOf(state.slots[0].at("velocity")), Values{0});
}

TEST_P(OptimizerTest, ARunCancelledAtAnyMomentResumesToTheSameBits) {
  constexpr int64_t kSteps = 300;
  Recipe recipe = {Options(kAdamW), {}, DType::kFloat32, 0.25};
  recipe.optimizer.bucket_bytes = 64;
  ParallelDevice& device = Parallel(3);
  Classifier calm(device, recipe);
  const absl::Time start = absl::Now();
  ASSERT_OK(calm.Train(0, kSteps));
  const absl::Duration step = (absl::Now() - start) / kSteps;
  Classifier harried(device, recipe);
  for (int64_t done = 0, round = 0; done < kSteps; ++round) {
    std::stop_source stop;
    const std::jthread canceller([&] {
      // Each round a little later, however fast this build is.
      absl::SleepFor(step * round / 37);
      stop.request_stop();
    });
    const absl::Status status =
        harried.Train(done, kSteps, {.stop_token = stop.get_token()});
    ASSERT_TRUE(status.ok() || absl::IsCancelled(status)) << status;
    ASSERT_TRUE(Must(FindDrift(device, harried.variables())).ranks.empty());
    done = Must(harried.optimizer().Report(device)).steps;
  }
  EXPECT_EQ(harried.Results(), calm.Results());
}

TEST_P(OptimizerTest, ItsStateMovesToAnyDeviceCount) {
  Recipe recipe = {Options(kAdamW), {}, DType::kFloat64, 0.25};
  ParallelDevice& four = Parallel(4);
  Classifier source(four, recipe);
  ASSERT_OK(source.Train(0, 3));
  const OptimizerState state = Must(source.optimizer().ExportState(four));
  EXPECT_EQ(Must(ToScalar<int64_t>(state.slots[5].at("updates"))), 1);
  Tensors weights;
  for (const Tensor& variable : source.variables()) {
    weights.push_back(
        Must(four.Unpack(Must(ops::ReadVariable(four, variable))))[0]);
  }
  ASSERT_OK(source.Train(3, 8));
  for (const int size : {1, 2, 4, 8}) {
    recipe.optimizer.sharded = size == 4 ? GetParam() : !GetParam();
    ParallelDevice& device = Parallel(size, {.strict = true});
    Classifier copy(device, recipe);
    ASSERT_OK(
        copy.optimizer().ImportState(device, state, copy.variables(), weights));
    const OptimizerState again = Must(copy.optimizer().ExportState(device));
    EXPECT_EQ(again.steps, 3);
    EXPECT_EQ(ValuesOf(again.slots[0].at("second_moment")),
              ValuesOf(state.slots[0].at("second_moment")));
    ASSERT_OK(copy.Train(3, 8));
    EXPECT_LE(Distance(copy.Results(), source.Results()),
              size == 4 ? 0 : 1e-13);
  }
}

TEST_P(OptimizerTest, AnIllFittingStateChangesNothing) {
  Start(2, {{1, 2}}, kAdamW);
  const OptimizerState fresh = Must(optimizer_->ExportState(*device_));
  ASSERT_OK(Step({Values{1, 1}, Values{1, 1}}));
  const PerReplica before = Weights();
  const auto expect_refusal = [&](const auto& spoil, const char* phrase) {
    OptimizerState state = fresh;
    spoil(state, state.slots[0]);
    EXPECT_ERROR(optimizer_->CheckState(state), kInvalidArgument, phrase);
    EXPECT_ERROR(
        optimizer_->ImportState(*device_, state, variables_, {Vector({0, 0})}),
        kInvalidArgument, phrase);
  };
  expect_refusal([](auto& state, auto&) { state.skipped_steps = 1; }, "1 of 0");
  expect_refusal([](auto& state, auto&) { state.slots.clear(); }, "for 0");
  expect_refusal([](auto&, auto& slots) { slots.erase("updates"); }, "lacks");
  expect_refusal([](auto&, auto& slots) { slots["velocity"]; }, "velocity");
  expect_refusal(
      [&](auto&, auto& slots) { slots["first_moment"] = Vector({}); },
      "variable 0: the slot \"first_moment\" must be float64[2]");
  EXPECT_ERROR(
      optimizer_->ImportState(*device_, fresh, variables_, {Vector({0})}),
      kInvalidArgument, "float64[1]");
  EXPECT_EQ(Weights(), before);
  EXPECT_EQ(Report().steps, 1);
}

TEST_P(OptimizerTest, SumsEveryUseOfAVariableAndMixesDTypes) {
  ParallelDevice& device = Parallel(2);
  const Tensor a = NewVariable(device, {3});
  const Tensor b =
      Must(ops::MakeVariable(device, Must(MakeScalar(device, 2.F))));
  const auto optimizer = Must(
      FusedOptimizer::Create(device, {a, b}, Options({.learning_rate = 1})));
  // It calls a built-in gradient, and goes on with the result.
  GradientRegistry registry;
  ASSERT_OK(registry.Register("Plus", [&](const GradientCall& call) {
    const Tensor once = Must(registry.Find("Add")(call));
    return ops::Add(call.executor, once, once);
  }));
  ASSERT_OK(context().RegisterFunction(
      "Plus", [](FunctionScope& scope, auto inputs, const Attributes&) {
        return scope.Execute({"Add"}, inputs);
      }));
  ASSERT_OK(device.Run([&](Replica& replica) {
    GradientTape tape(replica, &registry);
    PARDEV_RETURN_IF_ERROR(tape.Watch({a, b}));
    const Tensor x = Must(ops::ReadVariable(tape, a));
    Tensor y = Must(ops::ReadVariable(tape, b));
    y = Must(ops::Cast(tape, y, DType::kFloat64));
    y = Must(ops::Sub(tape, Must(ops::Mul(tape, x, y)), x));
    y = Must(tape.ExecuteOne({"Plus"}, {y, Must(ops::ReadVariable(tape, a))}));
    return optimizer->Minimize(replica, tape, y);  // As 2 * (a * b - a + a).
  }));
  EXPECT_THAT(ReadComponents(device, a), Each(Values{3 - 4}));
  EXPECT_EQ(Must(ToScalar<float>(Must(ops::ReadVariable(device, b)))), 2 - 6);
}

TEST_P(OptimizerTest, ALossComputedOffTheTapeIsAnError) {
  Start(2, {{1}}, {});
  EXPECT_ERROR(device_->Run([&](Replica& replica) {
    GradientTape tape(replica);
    PARDEV_RETURN_IF_ERROR(tape.Watch(variables_));
    const Tensor weight = Must(ops::ReadVariable(replica, variables_[0]));
    return optimizer_->Minimize(replica, tape, Must(ops::Square(tape, weight)));
  }),
               kInvalidArgument, "none of the optimizer's variables",
               "on the tape");
  EXPECT_EQ(Must(optimizer_->Report(*device_)).steps, 0);
}

TEST_P(OptimizerTest, RefusesBadArguments) {
  Start(2, {{1}}, {});
  for (const OptimizerOptions& options :
       {OptimizerOptions{.beta2 = 1}, OptimizerOptions{.epsilon = 0}}) {
    EXPECT_ERROR(FusedOptimizer::Create(*device_, variables_, options),
                 kInvalidArgument, "below 1 and epsilon positive");
  }
  EXPECT_ERROR(optimizer_->Apply(*device_, {Vector({1})}, -1), kInvalidArgument,
               "rate_scale");
  EXPECT_ERROR(optimizer_->Apply(*device_, {Vector({1, 2})}), kInvalidArgument,
               "variable 0", "float64[2]");
  EXPECT_ERROR(Step({Values{1}, Values{1}}, -1), kInvalidArgument, "examples");
  // The execution fails though the closure hides the error.
  EXPECT_ERROR(device_->Run([&](Replica& replica) {
    GradientTape elsewhere(context());
    optimizer_->Minimize(replica, elsewhere, Vector({1})).IgnoreError();
    return absl::OkStatus();
  }),
               kInvalidArgument, "must wrap the replica");
  EXPECT_THAT(Weights(), Each(Values{1}));
}

// Each device may hold `limit` times the weights.
absl::Status StepWithin(double limit, int size,
                        const OptimizerOptions& options) {
  constexpr int64_t kSide = 256;
  const auto context = Must(Context::Create(
      {.memory_limit = static_cast<size_t>(limit * kSide * kSide * 4)}));
  std::vector<std::string> names(size);
  for (int i = 0; i < size; ++i) names[i] = "cpu:" + std::to_string(i);
  const auto device = Must(context->CreateParallelDevice("custom:0", names));
  const Tensor w = Must(ops::MakeVariable(
      *device, Must(ops::Fill(*device, {DType::kFloat32, {kSide, kSide}}, 1))));
  PARDEV_ASSIGN_OR_RETURN(const auto optimizer,
                          FusedOptimizer::Create(*device, {w}, options));
  const auto step = [&](Replica& replica) {
    GradientTape tape(replica);
    PARDEV_RETURN_IF_ERROR(tape.Watch({w}));
    const Tensor x = Must(ops::Fill(tape, {DType::kFloat32, {1, kSide}}, 1));
    const Tensor y =
        Must(ops::MatMul(tape, x, Must(ops::ReadVariable(tape, w))));
    return optimizer->Minimize(replica, tape, y);
  };
  PARDEV_RETURN_IF_ERROR(device->Run(step));
  return device->Run(step);
}

TEST(OptimizerMemoryTest, AGradientIsComputedInItsBucket) {
  EXPECT_OK(StepWithin(2.1, 1, {}));
  EXPECT_ERROR(StepWithin(1.9, 1, {}), kResourceExhausted, "no room");
}

// The weights and the next ones, and an eighth of the rest.
TEST(OptimizerMemoryTest, ShardingDividesTheState) {
  EXPECT_OK(
      StepWithin(2.9, 8, {.kind = OptimizerKind::kAdam, .sharded = true}));
  EXPECT_ERROR(StepWithin(2.9, 8, {.kind = OptimizerKind::kAdam}),
               kResourceExhausted, "no room");
}

TEST(ScheduleTest, WarmsUpAndDecays) {
  const auto scales = [](Decay decay) {
    Values values;
    for (const int64_t step : {0, 1, 2, 4, 6, 10}) {
      values.push_back(Must(Schedule{2, decay, 4, 0.25}.At(step)));
    }
    return values;
  };
  EXPECT_EQ(scales(Decay::kNone), (Values{0.5, 1, 1, 1, 1, 1}));
  EXPECT_EQ(scales(Decay::kLinear), (Values{0.5, 1, 1, 0.625, 0.25, 0.25}));
  EXPECT_LT(Distance(scales(Decay::kCosine), scales(Decay::kLinear)), 1e-15);
  EXPECT_EQ(scales(Decay::kExponential),
            (Values{0.5, 1, 1, 0.5, 0.25, 0.0625}));
  EXPECT_EQ(scales(Decay::kStaircase), (Values{0.5, 1, 1, 1, 0.25, 0.0625}));
  EXPECT_ERROR(Schedule().At(-1), kInvalidArgument, "negative");
  EXPECT_ERROR(Schedule{.decay = Decay::kLinear}.At(0), kInvalidArgument,
               "decay_steps");
}

}  // namespace
}  // namespace pardev::testing
