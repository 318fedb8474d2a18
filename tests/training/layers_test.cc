// Initial weights, dropout, batch normalization, metrics and the drift check.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/training/batch_norm.h"
#include "pardev/training/drift.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/metrics.h"
#include "pardev/training/random.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

using ::testing::Each;

Tensor Ones(Executor& executor, const Shape& shape) {
  return Must(ops::Fill(executor, {DType::kFloat64, shape}, 1));
}

using RandomTest = TrainingTest;

TEST_F(RandomTest, OneSeedGivesEqualWeightsOnAllDevices) {
  ParallelDevice& device = Parallel(4);
  const TensorSpec spec = {DType::kFloat64, {24, 72}};
  const Values glorot = ValuesOf(Must(GlorotUniform(cpu(), spec, 1, 2)));
  EXPECT_THAT(ComponentsOf(device, Must(GlorotUniform(device, spec, 1, 2))),
              Each(glorot));
  EXPECT_NE(ValuesOf(Must(GlorotUniform(cpu(), spec, 1, 3))), glorot);
  EXPECT_NE(ValuesOf(Must(GlorotUniform(cpu(), spec, 2, 2))), glorot);
  EXPECT_NEAR(std::ranges::max(glorot), 0.2475, 0.0025);
  EXPECT_NEAR(std::ranges::min(ValuesOf(Must(HeUniform(cpu(), spec, 1, 2)))),
              -0.495, 0.005);
  EXPECT_ERROR(HeUniform(cpu(), {DType::kFloat32, {3}}, 0, 0), kInvalidArgument,
               "float32[3]");
}

TEST_F(RandomTest, DropoutMasksDifferBetweenDevicesAndAreThoseOfOne) {
  constexpr DropoutOptions kOptions = {.rate = 0.5, .seed = 1};
  ParallelDevice& device = Parallel(4);
  const auto masks = [&] {
    return ComponentsOf(
        device, Must(device.RunAndPack([&](Replica& replica) {
          return Tensors{Must(Dropout(replica, Ones(replica, {2, 131}),
                                      2 * replica.rank(), kOptions))};
        }))[0]);
  };
  const PerReplica first = masks();
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), 4);
  EXPECT_EQ(masks(), first);
  Values joined;
  for (const Values& x : first) joined.insert(joined.end(), x.begin(), x.end());
  EXPECT_EQ(ValuesOf(Must(Dropout(cpu(), Ones(cpu(), {8, 131}), 0, kOptions))),
            joined);
}

TEST_F(RandomTest, DropoutKeepsItsShareAndDrawsAnewForEachKey) {
  const Tensor x = Ones(cpu(), {100, 256});
  const Values base = ValuesOf(Must(Dropout(cpu(), x, 0, {.rate = 0.75})));
  EXPECT_THAT(base, Each(::testing::AnyOf(0, 4)));
  EXPECT_NEAR(std::ranges::count(base, 4), 6400, 300);
  // Independent masks both keep a sixteenth of the elements.
  const auto expect_independent = [&](const Values& other) {
    int both = 0;
    for (size_t i = 0; i < base.size(); ++i) both += base[i] * other[i] > 0;
    EXPECT_NEAR(both, 1600, 200);
  };
  for (const DropoutOptions& options :
       std::vector<DropoutOptions>{{0.75, 1},
                                   {0.75, uint64_t{1} << 63},
                                   {0.75, 0, 1},
                                   {0.75, 0, int64_t{1} << 32},
                                   {0.75, 0, 0, 1}}) {
    expect_independent(ValuesOf(Must(Dropout(cpu(), x, 0, options))));
  }
  for (const int shift : {1, 4, 128, 256}) {
    Values shifted = base;
    std::rotate(shifted.begin(), shifted.begin() + shift, shifted.end());
    expect_independent(shifted);
  }
}

TEST_F(RandomTest, TheGradientOfDropoutIsItsMask) {
  const Tensor x = Ones(cpu(), {3, 2, 5});
  GradientTape tape(cpu());
  ASSERT_OK(tape.Watch({x}));
  const Tensor y = Must(Dropout(tape, x, 9, {.rate = 0.3, .step = 4}));
  EXPECT_EQ(ValuesOf(Must(tape.Gradients(y, {x}))[0]), ValuesOf(y));
}

TEST_F(RandomTest, DropoutRefusesBadArguments) {
  const Tensor x = Ones(cpu(), {2, 2});
  EXPECT_ERROR(Dropout(cpu(), x, 0, {1}), kInvalidArgument, "rate");
  EXPECT_ERROR(Dropout(cpu(), x, -1, {0.5}), kInvalidArgument, "first_example");
  EXPECT_ERROR(Dropout(cpu(), x, 0, {0.5, 0, -1}), kInvalidArgument, "step");
  EXPECT_ERROR(Dropout(cpu(), x, 0, {0.5, 0, 0, 1 << 15}), kInvalidArgument,
               "layer");
  EXPECT_ERROR(Dropout(cpu(), Ones(cpu(), {}), 0, {0.5}), kInvalidArgument,
               "a row for each example");
  EXPECT_ERROR(Dropout(Parallel(2), x, 0, {0.5}), kInvalidArgument,
               "same mask");
}

class BatchNormTest : public TrainingTest {
 protected:
  // Trains one feature op by op, and joins the replicas' results.
  Values Train(const PerReplica& shards) {
    const Tensor x =
        Must(ops::Reshape(device_, PackVectors(device_, shards), {-1, 1, 1}));
    Values joined;
    for (const Values& y :
         ComponentsOf(device_, Must(norm_.Train(device_, x)))) {
      joined.insert(joined.end(), y.begin(), y.end());
    }
    return joined;
  }

  void ExpectRunning(double mean, double variance) {
    EXPECT_THAT(ReadComponents(device_, norm_.running_mean()),
                Each(Values{mean}));
    EXPECT_THAT(ReadComponents(device_, norm_.running_variance()),
                Each(Values{variance}));
  }

  ParallelDevice& device_ = Parallel(3);
  BatchNorm norm_ = Must(BatchNorm::Create(
      device_, 1, {.dtype = DType::kFloat64, .momentum = 0.5, .epsilon = 3}));
};

TEST_F(BatchNormTest, UsesTheGlobalBatchAndEvaluatesByRunningStatistics) {
  EXPECT_EQ(Train({{5}, {}, {7}}), (Values{-0.5, 0.5}));
  ExpectRunning(3, 1.5);
  const Tensor y = Must(norm_.Evaluate(device_, Ones(device_, {1, 1})));
  EXPECT_DOUBLE_EQ(ValuesOf(y)[0], -2 / std::sqrt(4.5));
  ExpectRunning(3, 1.5);
}

TEST_F(BatchNormTest, ALargeMeanDoesNotCancelTheVariance) {
  EXPECT_EQ(Train({{1e12 - 1}, {1e12 + 1}, {}}), (Values{-0.5, 0.5}));
}

TEST_F(BatchNormTest, OnlyFiniteValuesEnterTheRunningStatistics) {
  EXPECT_EQ(Train({{}, {}, {}}), Values());
  EXPECT_TRUE(std::isnan(Train({{1}, {std::nan("")}, {}})[0]));
  ExpectRunning(0, 1);
  EXPECT_EQ(Train({{}, {8}, {}}), Values{0});
  ExpectRunning(4, 1);
}

TEST_F(BatchNormTest, OnAReplicasTapeTheStatisticsWaitForTheGradients) {
  for (const bool differentiates : {false, true}) {
    ExpectRunning(0, 1);
    ASSERT_OK(device_.Run([&](Replica& replica) {
      GradientTape tape(replica);
      PARDEV_RETURN_IF_ERROR(tape.Watch({norm_.scale()}));
      const Tensor y = Must(norm_.Train(tape, Ones(replica, {1, 1})));
      return differentiates ? tape.Gradients(y, {norm_.scale()}).status()
                            : absl::OkStatus();
    }));
  }
  ExpectRunning(0.5, 0.5);
}

TEST_F(BatchNormTest, RefusesBadArguments) {
  for (const Shape& shape : {Shape{1}, Shape{2, 3}}) {
    EXPECT_ERROR(norm_.Train(device_, Ones(device_, shape)), kInvalidArgument,
                 "float64[examples, ..., 1]", ShapeString(shape));
    EXPECT_ERROR(norm_.Evaluate(device_, Ones(device_, shape)),
                 kInvalidArgument, ShapeString(shape));
  }
  EXPECT_ERROR(BatchNorm::Create(cpu(), 1, {.momentum = 2}), kInvalidArgument,
               "momentum");
  EXPECT_ERROR(BatchNorm::Create(cpu(), 1, {DType::kInt32}), kInvalidArgument,
               "int32");
}

using MeanMetricTest = TrainingTest;

TEST_F(MeanMetricTest, WeighsByExampleCountOverBatchesAndReplicas) {
  const std::vector<PerReplica> batches = {{{1}, {2, 3}}, {{}, {10}}, {}};
  ASSERT_OK(Parallel(3).Run([&](Replica& replica) {
    MeanMetric metric;
    EXPECT_TRUE(std::isnan(Must(metric.Totals(replica)).mean()));
    for (const Values& batch : batches[replica.rank()]) {
      PARDEV_RETURN_IF_ERROR(metric.Add(replica, Vector(batch)));
    }
    const MetricTotals totals = Must(metric.Totals(replica));
    EXPECT_EQ(totals.count, 4);
    EXPECT_EQ(totals.mean(), 4);
    return absl::OkStatus();
  }));
}

using DriftTest = TrainingTest;

TEST_F(DriftTest, FindsTheOddReplicaAndABroadcastMendsIt) {
  ParallelDevice& device = Parallel(3);
  const Values good = {0, 1, 2};
  const Tensors variables = {
      Must(ops::MakeVariable(device, Must(MakeScalar<int8_t>(device, 1)))),
      NewVariable(device, good)};
  int culprit = 0;
  for (const Values& odd : {Values{0, std::nextafter(1.0, 2), 2},
                            Values{-0.0, 1, 2}, Values{0, 2, 1}}) {
    PerReplica values(3, good);
    values[culprit] = odd;
    ASSERT_OK(
        ops::AssignVariable(device, variables[1], PackVectors(device, values)));
    const Drift drift = Must(FindDrift(device, variables));
    EXPECT_EQ(drift.ranks, std::vector{culprit++});
    ASSERT_OK(BroadcastVariables(device, variables, drift.reference));
    EXPECT_THAT(ReadComponents(device, variables[1]), Each(good));
    EXPECT_TRUE(Must(FindDrift(device, variables)).ranks.empty());
  }
}

TEST_F(DriftTest, ABroadcastThatFailsChangesNothing) {
  ParallelDevice& device = Parallel(2);
  const Tensors variables = {
      Must(ops::MakeVariable(device, PackVectors(device, {{1}, {2}}))),
      Must(ops::MakeVariable(device, PackVectors(device, {{1}, {2, 3}})))};
  EXPECT_ERROR(BroadcastVariables(device, variables), kInvalidArgument, "[2]");
  EXPECT_EQ(ReadComponents(device, variables[0]), (PerReplica{{1}, {2}}));
}

}  // namespace
}  // namespace pardev::testing
