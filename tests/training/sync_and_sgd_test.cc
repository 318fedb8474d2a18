#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/reduction.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_sync.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/optimizer.h"
#include "pardev/training/sgd.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

using ::testing::DoubleEq;
using ::testing::Each;
using ::testing::ElementsAre;

class GradientSyncTest : public TrainingTest {
 protected:
  // The losses are w * x with w = 1, so their mean and its gradient are equal.
  void ExpectMean(const PerReplica& shards, int64_t count, double mean) {
    ParallelDevice& device = Parallel(static_cast<int>(shards.size()));
    const Tensor w = NewVariable(device, {1});
    const Tensor x = PackVectors(device, shards);
    for (const bool count_is_known : {false, true}) {
      const auto step = [&](auto& executor) -> absl::StatusOr<Tensors> {
        GradientTape tape(executor);
        PARDEV_RETURN_IF_ERROR(tape.Watch({w}));
        const Tensor losses =
            Must(ops::Mul(tape, Must(ops::ReadVariable(tape, w)), x));
        const Tensor share =
            Must(count_is_known ? ShareOfMean(tape, losses, count)
                                : ShareOfMean(tape, losses));
        const Tensors gradients = Must(tape.Gradients(share, {w}));
        return Tensors{Must(executor.AllReduce(share)),
                       Must(AllReduceGradients(executor, {w}, gradients))[0]};
      };
      for (const Tensors& results :
           {Must(step(device)), Must(device.RunAndPack(step))}) {
        for (const Tensor& result : results) {
          EXPECT_THAT(ComponentsOf(device, result),
                      Each(ElementsAre(DoubleEq(mean))));
        }
      }
    }
  }
};

TEST_F(GradientSyncTest, OneDevice) { ExpectMean({{1, 2, 3, 10}}, 4, 4); }

TEST_F(GradientSyncTest, UnevenShards) { ExpectMean({{1, 2, 3}, {10}}, 4, 4); }

TEST_F(GradientSyncTest, EmptyShards) { ExpectMean({{}, {2}, {4}, {}}, 2, 3); }

TEST_F(GradientSyncTest, TheShareOfAPlainDeviceIsTheMean) {
  EXPECT_THAT(ValuesOf(Must(ShareOfMean(context(), Vector({1, 2, 6})))),
              ElementsAre(3));
}

TEST_F(GradientSyncTest, AGradientMissingOnOneReplicaIsZeroThere) {
  ParallelDevice& device = Parallel(2);
  const Tensors variables = {NewVariable(device, {1}), NewVariable(device, {1}),
                             NewVariable(device, {1, 1})};
  const Tensors reduced =
      Must(device.RunAndPack([&](Replica& replica) -> absl::StatusOr<Tensors> {
        const Tensors local = replica.rank() == 0
                                  ? Tensors{Vector({4}), nullptr, nullptr}
                                  : Tensors{nullptr, nullptr, Vector({6, 8})};
        const Tensors all = Must(
            AllReduceGradients(replica, variables, local, Reduction::kMean));
        EXPECT_EQ(all[1], nullptr);
        return Tensors{all[0], all[2]};
      }));
  EXPECT_EQ(ComponentsOf(device, reduced[0]), (PerReplica{{2}, {2}}));
  EXPECT_EQ(ComponentsOf(device, reduced[1]), (PerReplica{{3, 4}, {3, 4}}));
}

TEST_F(GradientSyncTest, KeepsNullGradientsInTheirPlace) {
  ParallelDevice& device = Parallel(2);
  const Tensors reduced = Must(AllReduceGradients(
      device, {NewVariable(device, {1}), NewVariable(device, {1})},
      {nullptr, PackVectors(device, {{1}, {2}})}));
  EXPECT_EQ(reduced[0], nullptr);
  EXPECT_EQ(ComponentsOf(device, reduced[1]), (PerReplica{{3}, {3}}));
}

TEST_F(GradientSyncTest, RefusesBadArguments) {
  ParallelDevice& device = Parallel(2);
  const Tensor x = Vector({1});
  EXPECT_ERROR(AllReduceGradients(device, {NewVariable(device, {1})}, {x, x}),
               kInvalidArgument, "2 gradients for 1");
  EXPECT_ERROR(AllReduceGradients(device, {x}, {x}), kInvalidArgument,
               "not a variable");
  EXPECT_ERROR(ShareOfMean(context(), x, 0), kInvalidArgument, "positive");
  EXPECT_ERROR(ShareOfMean(context(), Must(MakeScalar(cpu(), 1))),
               kInvalidArgument, "float");
}

using SgdTest = TrainingTest;

constexpr SgdOptions kHalves = {.learning_rate = 0.5, .momentum = 0.5};

TEST_F(SgdTest, FollowsTheMomentumRuleAndSkipsNullGradients) {
  const Tensor a = NewVariable(cpu(), {10, 20});
  const Tensor b = NewVariable(cpu(), {10});
  const auto sgd = Must(CreateSgd(context(), {a, b}, kHalves));
  const auto read = [&](const Tensor& variable) {
    return ValuesOf(Must(ops::ReadVariable(context(), variable)));
  };
  ASSERT_OK(sgd->Apply(context(), {Vector({4, 8}), Vector({4})}));
  ASSERT_OK(sgd->Apply(context(), {Vector({4, 0}), nullptr}));
  ASSERT_OK(sgd->Apply(context(), {Tensor(), Tensor()}));
  EXPECT_THAT(read(a), ElementsAre(10 - 2 - 3, 20 - 4 - 2));
  EXPECT_THAT(read(b), ElementsAre(8));
  ASSERT_OK(sgd->Apply(context(), {nullptr, Vector({0})}));
  EXPECT_THAT(read(b), ElementsAre(7));
}

TEST_F(SgdTest, UpdatesInPlaceWhileTheSpentTapeLives) {
  const Tensor w = NewVariable(cpu(), Values(1000, 1));
  const auto sgd = Must(CreateSgd(context(), {w}, {.learning_rate = 0.25}));
  const void* before = Must(ops::ReadVariable(context(), w))->data();
  GradientTape tape(context());
  ASSERT_OK(tape.Watch({w}));
  const Tensor loss = Must(ops::Square(tape, Must(ops::ReadVariable(tape, w))));
  ASSERT_OK(sgd->Apply(context(), Must(tape.Gradients(loss, {w}))));
  const Tensor after = Must(ops::ReadVariable(context(), w));
  EXPECT_EQ(after->data(), before);
  EXPECT_THAT(ValuesOf(after), Each(0.5));
}

TEST_F(SgdTest, AppliesAStepOnEveryReplicaOrOnNone) {
  constexpr int kReplicas = 3;
  ParallelDevice& device = Parallel(kReplicas);
  const Tensors variables = {NewVariable(device, {10}),
                             NewVariable(device, {20})};
  const auto sgd = Must(CreateSgd(device, variables, kHalves));
  const Tensor good = Vector({4});
  for (int culprit = 0; culprit < kReplicas; ++culprit) {
    EXPECT_ERROR(device.Run([&](Replica& replica) {
      if (replica.rank() == culprit) return absl::DataLossError("injected");
      return sgd->Apply(replica, {good, good});
    }),
                 kDataLoss, "injected");
    PerReplica misshapen(kReplicas, {4});
    misshapen[culprit] = {4, 4};
    EXPECT_ERROR(sgd->Apply(device, {good, PackVectors(device, misshapen)}),
                 kInvalidArgument, "[2]");
  }
  // A trace of those steps, in a velocity too, would show in this one.
  ASSERT_OK(sgd->Apply(device, {good, good}));
  EXPECT_THAT(ReadComponents(device, variables[0]), Each(ElementsAre(8)));
  EXPECT_THAT(ReadComponents(device, variables[1]), Each(ElementsAre(18)));
}

TEST_F(SgdTest, RefusesBadArguments) {
  const Tensor w = NewVariable(cpu(), {1});
  const Tensor integer =
      Must(ops::MakeVariable(cpu(), Must(MakeScalar(cpu(), 1))));
  EXPECT_ERROR(CreateSgd(context(), {w}, {.learning_rate = -1}),
               kInvalidArgument, "learning_rate");
  EXPECT_ERROR(CreateSgd(context(), {w}, {.momentum = std::nan("")}),
               kInvalidArgument, "momentum");
  EXPECT_ERROR(CreateSgd(context(), {w, w}), kInvalidArgument, "twice");
  EXPECT_ERROR(CreateSgd(context(), {integer}), kInvalidArgument, "int32");
  EXPECT_ERROR(CreateSgd(context(), {Vector({1})}), kInvalidArgument,
               "not a variable");
  EXPECT_ERROR(Must(CreateSgd(context(), {w}))->Apply(context(), {}),
               kInvalidArgument, "0 gradients for 1");
}

}  // namespace
}  // namespace pardev::testing
