#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gtest/gtest.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_registry.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/random.h"
#include "tests/gpu_double/control.h"
#include "tests/support/status_matchers.h"
#include "tests/training/classifier.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

class GpuTrainingTest : public TrainingTest {
 protected:
  void SetUp() override { PARDEV_REQUIRE_GPUS(1); }

  // Every kind of update, in one bucket and in several.
  void ExpectResultsOfACpu(ParallelDevice& device) {
    const Recipe recipes[] = {
        {{.learning_rate = 0.1, .bucket_bytes = 64}},
        {{.learning_rate = 0.1, .momentum = 0.9, .sharded = true},
         {},
         DType::kFloat64},
        {{.kind = OptimizerKind::kAdamW,
          .learning_rate = 0.02,
          .weight_decay = 0.1,
          .max_gradient_norm = 0.5,
          .sharded = true,
          .bucket_bytes = 64},
         {},
         DType::kFloat32,
         0.25},
        {{.kind = OptimizerKind::kAdam, .bucket_bytes = 64},
         {},
         DType::kFloat64,
         0.25,
         false,
         2}};
    for (const Recipe& recipe : recipes) {
      EXPECT_LT(Distance(TrainedResults(device, recipe),
                         TrainedResults(Parallel(1), recipe)),
                recipe.dtype == DType::kFloat32 ? 1e-5 : 1e-13);
    }
    EXPECT_OK(device.Synchronize());
  }

  void ExpectOverlap(BackendKind backend);
};

TEST_F(GpuTrainingTest, OneGpu) { ExpectResultsOfACpu(On({"gpu:0"})); }

TEST_F(GpuTrainingTest, SevenReplicasOnOneGpu) {
  ExpectResultsOfACpu(On(std::vector<std::string>(7, "gpu:0")));
}

TEST_F(GpuTrainingTest, AGpuAndACpuDoNotDrift) {
  ExpectResultsOfACpu(On({"cpu:0", "gpu:0"}));
}

TEST_F(GpuTrainingTest, TwoGpus) {
  PARDEV_REQUIRE_GPUS(2);
  ExpectResultsOfACpu(On({"gpu:0", "gpu:1"}));
}

// On inputs that take several blocks of threads, and on empty ones.
TEST_F(GpuTrainingTest, KernelsGiveTheResultsOfTheCpus) {
  Device& gpu = *Must(context().FindDevice("gpu:0"));
  for (const int64_t rows : {0, 1, 17000}) {
    const Tensor x =
        Must(GlorotUniform(cpu(), {DType::kFloat64, {rows, 5}}, 1, 0));
    const Tensor y = Must(ops::Cast(cpu(), x, DType::kFloat32));
    const Tensor z = Must(ops::Cast(cpu(), x, DType::kFloat16));
    const auto results = [&](Device& device, const Op& op, const Tensors& in) {
      return Must(device.ExecuteOne(op, in));
    };
    for (const auto& [op, inputs] :
         {std::pair(Op{"pardev.SumOfSquares"}, Tensors{x, y}),
          std::pair(Op{"pardev.Moments"}, Tensors{y, y})}) {
      EXPECT_LT(Distance(ValuesOf(results(gpu, op, inputs)),
                         ValuesOf(results(cpu(), op, inputs))),
                1e-11);
    }
    const Op fingerprint = {"pardev.Fingerprint"};
    EXPECT_EQ(Must(ToScalar<uint64_t>(results(gpu, fingerprint, {x, z, y}))),
              Must(ToScalar<uint64_t>(results(cpu(), fingerprint, {x, z, y}))));
    EXPECT_EQ(ValuesOf(Must(Dropout(gpu, x, 3, {0.5, 1, 2, 3}))),
              ValuesOf(Must(Dropout(cpu(), x, 3, {0.5, 1, 2, 3}))));
  }
}

TEST_F(GpuTrainingTest, SkipsAStepAndMovesItsStateToACpu) {
  ParallelDevice& device = On({"gpu:0", "gpu:0"});
  const OptimizerOptions options = {
      .learning_rate = 1, .momentum = 0.5, .sharded = true};
  const Tensors variables = {NewVariable(device, {1, 2}),
                             NewVariable(device, {3})};
  const auto sgd = Must(FusedOptimizer::Create(device, variables, options));
  ASSERT_OK(sgd->Apply(device, {Vector({4, 8}), Vector({2})}));
  ASSERT_OK(sgd->Apply(device, {Vector({1, std::nan("")}), Vector({1})}));
  const OptimizerState state = Must(sgd->ExportState(device));
  EXPECT_EQ(state.skipped_steps, 1);
  EXPECT_EQ(ReadComponents(device, variables[1]), (PerReplica{{1}, {1}}));
  ASSERT_OK(sgd->ImportState(device, state));
  ASSERT_OK(sgd->Apply(device, {Vector({0, 0}), nullptr}));
  EXPECT_EQ(ReadComponents(device, variables[0])[1], (Values{-5, -10}));

  const Tensors on_cpu = {NewVariable(cpu(), {0, 0}), NewVariable(cpu(), {0})};
  const auto copy = Must(FusedOptimizer::Create(context(), on_cpu, options));
  ASSERT_OK(copy->ImportState(context(), state));
  EXPECT_EQ(
      ValuesOf(Must(copy->ExportState(context())).slots[0].at("velocity")),
      (Values{4, 8}));
}

// While gpu:1 hangs, no reduction can end. The last layer's has been enqueued
// when the walk reaches the first layer, and gpu:0 must still get work done.
void GpuTrainingTest::ExpectOverlap(BackendKind backend) {
  ParallelDevice& device = On({"gpu:0", "gpu:1"}, {.backend = backend});
  const Tensors variables = {NewVariable(device, {2}),
                             NewVariable(device, {3})};
  const auto sgd = Must(FusedOptimizer::Create(
      device, variables, {.learning_rate = 1, .bucket_bytes = 1}));
  ASSERT_OK(context().RegisterFunction(
      "Probe", [](FunctionScope& scope, auto inputs, const Attributes&) {
        return scope.Execute({"Alias"}, inputs);
      }));
  int waits = 0;
  GradientRegistry registry;
  ASSERT_OK(registry.Register("Probe", [&](const GradientCall& call) {
    const Tensor& upstream = call.output_gradients[0];
    if (upstream->device() == device.components()[0]) {
      EXPECT_GT(gpu_double::CallCount("cudaStreamWaitEvent"), waits);
      EXPECT_EQ(ValuesOf(upstream).size(), 1);
      gpu_double::Resume(1);
    }
    return upstream;
  }));
  for (const bool hangs : {false, true}) {
    ASSERT_OK(device.Run([&](Replica& replica) {
      GradientTape tape(replica, &registry);
      PARDEV_RETURN_IF_ERROR(tape.Watch(variables));
      Tensor y = Must(ops::ReadVariable(tape, variables[0]));
      y = Must(tape.ExecuteOne({"Probe"}, {y}));
      y = Must(ops::Mul(tape, y, Must(ops::ReadVariable(tape, variables[1]))));
      y = Must(ops::Neg(tape, y));
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
      if (replica.rank() == 0) {
        if (hangs) gpu_double::Hang(1);
        waits = gpu_double::CallCount("cudaStreamWaitEvent");
      }
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
      return sgd->Minimize(replica, tape, y);
    }));
    ASSERT_OK(device.Synchronize());
  }
  EXPECT_EQ(ReadComponents(device, variables[0]), (PerReplica{{10}, {10}}));
}

TEST_F(GpuTrainingTest, AReductionOverlapsTheBackwardPass) {
  PARDEV_REQUIRE_DOUBLE();
  ExpectOverlap(BackendKind::kCuda);
}

#ifdef PARDEV_TESTS_NCCL
TEST_F(GpuTrainingTest, AReductionByNcclOverlapsTheBackwardPass) {
  PARDEV_REQUIRE_DOUBLE();
  ExpectOverlap(BackendKind::kNccl);
}
#endif

// The first replica's last variable is whole before a collective of the walk,
// and the second's only after it.
TEST_F(GpuTrainingTest, ReplicasThatWalkDifferentlyReduceAfterwards) {
  ParallelDevice& device = On({"gpu:0", "gpu:0"});
  const Tensors variables = {NewVariable(device, {2}),
                             NewVariable(device, {3})};
  const auto sgd = Must(FusedOptimizer::Create(
      device, variables, {.learning_rate = 1, .bucket_bytes = 1}));
  ASSERT_OK(device.Run([&](Replica& replica) {
    GradientTape tape(replica);
    PARDEV_RETURN_IF_ERROR(tape.Watch(variables));
    Tensor y = Must(ops::ReadVariable(tape, variables[0]));
    const Tensor w = Must(ops::ReadVariable(tape, variables[1]));
    if (replica.rank() == 1) y = Must(ops::Mul(tape, y, w));
    y = Must(ops::CollectiveReduce(tape, y));
    if (replica.rank() == 0) y = Must(ops::Mul(tape, y, w));
    return sgd->Minimize(replica, tape,
                         y);  // The mean of both is a(1 + w)^2/2.
  }));
  EXPECT_EQ(ReadComponents(device, variables[0])[0], Values{2 - 8});
  EXPECT_EQ(ReadComponents(device, variables[1])[0], Values{3 - 8});
}

}  // namespace
}  // namespace pardev::testing
