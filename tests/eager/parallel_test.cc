// The runtime's ops on a parallel device, and their failures.

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <stdexcept>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

class ParallelOpsTest : public EagerTest {
 protected:
  ParallelOpsTest() : EagerTest({.memory_limit = 1 << 20}) {}

  // Every test ends with a device that still works.
  void TearDown() override {
    EXPECT_TRUE(Are(ops::CollectiveReduce(*device_, Each({1, 2})), {3, 3}));
  }

  Tensor Each(absl::Span<const float> values) {
    return Must(device_->ScalarsFromSequence(values));
  }

  std::shared_ptr<ParallelDevice> device_ = Parallel();
};

TEST_F(ParallelOpsTest, CollectiveReduceMergesAndDivides) {
  const std::pair<const char*, float> results[] = {
      {"Add", 8}, {"Mul", 12}, {"Min", 2}, {"Max", 6}};
  for (const auto& [merge_op, result] : results) {
    EXPECT_TRUE(Are(ops::CollectiveReduce(*context_, Each({2, 6}), merge_op),
                    {result, result}));
    EXPECT_TRUE(
        Are(ops::CollectiveReduce(*context_, Each({2, 6}), merge_op, "Div"),
            {result / 2, result / 2}));
    EXPECT_TRUE(Is(ops::CollectiveReduce(*context_, Scalar(5), merge_op, "Div"),
                   {}, {5}));
  }
  constexpr int32_t kMax = std::numeric_limits<int32_t>::max();
  EXPECT_TRUE(Are<int32_t>(
      ops::CollectiveReduce(*device_, Scalar<int32_t>(kMax), "Add", "Div"),
      {kMax, kMax}));
  EXPECT_ERROR(ops::CollectiveReduce(*device_, Scalar(1), "Sum"),
               kInvalidArgument, "merge_op", "Sum");
  EXPECT_ERROR(ops::CollectiveReduce(*device_, Scalar(1), "Add", "Mean"),
               kInvalidArgument, "final_op", "Mean");
  EXPECT_ERROR(
      device_->Execute({"CollectiveReduce", {{"group_size", 3}}}, {Scalar(1)}),
      kInvalidArgument, "group_size is 3", "group of 2");
}

TEST_F(ParallelOpsTest, AnUnregisteredDeviceAttractsOpsToo) {
  const auto other = Must(ParallelDevice::Create({cpu1_, cpu0_}));
  EXPECT_TRUE(Are(ops::Add(*context_, Scalar(10),
                           Must(other->ScalarsFromSequence<float>({1, 2}))),
                  {11, 12}));
}

TEST_F(ParallelOpsTest, AFailedCreationRegistersNothing) {
  EXPECT_ERROR(context_->CreateParallelDevice("custom:1", {"cpu:0", "tpu:0"}),
               kNotFound, "tpu:0");
  EXPECT_EQ(Must(context_->CreateParallelDevice("custom:1", {"cpu:0"}))->name(),
            "CUSTOM:1");
}

TEST_F(ParallelOpsTest, AFunctionCapturesParallelTensors) {
  ASSERT_OK(context_->RegisterFunction(
      "AddCaptured",
      [captured = Each({1, 2})](FunctionScope& scope,
                                absl::Span<const Tensor> inputs,
                                const Attributes&) -> absl::StatusOr<Tensors> {
        PARDEV_ASSIGN_OR_RETURN(const Tensor sum,
                                ops::Add(scope, inputs[0], captured));
        return Tensors{sum, captured};
      }));
  const Tensors outputs = Must(device_->Execute({"AddCaptured"}, {Scalar(10)}));
  EXPECT_TRUE(Are(outputs[0], {11, 12}));
  EXPECT_TRUE(Are(outputs[1], {1, 2}));
}

TEST_F(ParallelOpsTest, AKernelThrowsOnOneDeviceOrAll) {
  ASSERT_OK(context_->RegisterOp("ThrowIfSet", LikeInputs));
  ASSERT_OK(context_->RegisterKernel("ThrowIfSet", DeviceType::kCpu,
                                     [](const KernelCall& call) {
                                       if (*call.inputs[0].data<float>() != 0) {
                                         throw std::runtime_error("it was set");
                                       }
                                       return call.replica->Barrier();
                                     }));
  EXPECT_ERROR(device_->Execute({"ThrowIfSet"}, {Each({1, 0})}), kUnknown,
               "it was set", "CPU:0");
  EXPECT_ERROR(device_->Execute({"ThrowIfSet"}, {Each({0, 1})}), kUnknown,
               "it was set", "CPU:1");
  EXPECT_ERROR(device_->Execute({"ThrowIfSet"}, {Each({1, 1})}), kUnknown,
               "it was set");
}

TEST_F(ParallelOpsTest, KernelsAndFunctionsStopWhenCancelled) {
  std::atomic<int> running = 0;
  ASSERT_OK(context_->RegisterOp("Poll", LikeInputs));
  ASSERT_OK(context_->RegisterKernel(
      "Poll", DeviceType::kCpu, [&](const KernelCall& call) {
        ++running;
        while (!call.stop_token().stop_requested()) std::this_thread::yield();
        return absl::CancelledError("stopped");
      }));
  ASSERT_OK(context_->RegisterFunction(
      "Loop", [&](FunctionScope& scope, auto&&...) -> absl::StatusOr<Tensors> {
        ++running;
        while (true) PARDEV_RETURN_IF_ERROR(ops::Fill(scope, {}, 0).status());
      }));
  for (const char* name : {"Poll", "Loop"}) {
    running = 0;
    Execution execution = device_->StartExecute({name}, {});
    while (running < 2) std::this_thread::yield();
    execution.Cancel();
    EXPECT_ERROR(execution.Join(), kCancelled);
  }
}

TEST_F(ParallelOpsTest, AnAllocationFailsOnOneReplica) {
  const Tensor x = Must(ops::Fill(*device_, {DType::kFloat32, {1 << 16}}, 1));
  Tensor hog = Must(ops::Fill(*cpu1_, {DType::kFloat32, {3 << 16}}, 0));
  EXPECT_ERROR(ops::Neg(*device_, x), kResourceExhausted, "CPU:1",
               "memory limit");
  EXPECT_ERROR(ops::CollectiveReduce(*device_, x), kResourceExhausted, "CPU:1");
  hog.reset();
  EXPECT_TRUE(Are(ops::Mean(*device_, Must(ops::CollectiveReduce(*device_, x))),
                  {2, 2}));
}

TEST_F(ParallelOpsTest, AMirroredVariableIsReadButNotWritten) {
  const Tensor variable = Must(ops::MakeVariable(*cpu0_, Scalar(7)));
  EXPECT_TRUE(Are(ops::ReadVariable(*device_, variable), {7, 7}));
  EXPECT_ERROR(ops::AssignAddVariable(*context_, variable, Each({1, 2})),
               kInvalidArgument, "create the variable on the parallel device");
  EXPECT_TRUE(Is(ops::ReadVariable(*cpu0_, variable), {}, {7}));
}

TEST_F(ParallelOpsTest, ASynchronizedStepAppliesOnAllReplicasOrNone) {
  const Tensor w = Must(ops::MakeVariable(*context_, Each({10, 20})));
  const Tensor v = Must(ops::MakeVariable(*context_, Each({0, 0})));
  const ops::MomentumOptions options = {.learning_rate = 1,
                                        .synchronized = true};
  const Tensor bad = Make({1}, {1});
  for (const Tensors& parts :
       {Tensors{Scalar(1), bad}, Tensors{bad, Scalar(1)}}) {
    EXPECT_ERROR(ops::ApplyMomentum(
                     *device_, {w, v, Must(device_->Pack(parts))}, options),
                 kInvalidArgument, "float32[1]");
    EXPECT_TRUE(Are(ops::ReadVariable(*device_, w), {10, 20}));
  }
  EXPECT_OK(ops::ApplyMomentum(*device_, {w, v, Each({1, 2})}, options));
  EXPECT_TRUE(Are(ops::ReadVariable(*device_, w), {9, 18}));
}

TEST_F(ParallelOpsTest, GradientOpsFollowRaggedShapes) {
  const Tensor x =
      Must(device_->Pack({Make({1, 2, 3, 4}, {4}), Make({}, {0})}));
  const Tensor gradient = Must(ops::MeanGrad(*device_, Scalar(8), x));
  const Tensors parts = Must(device_->Unpack(gradient));
  EXPECT_TRUE(Is(parts[0], {4}, {2, 2, 2, 2}));
  EXPECT_TRUE(Is(parts[1], {0}, {}));
  EXPECT_TRUE(Are(ops::SumLike(*device_, gradient, Scalar(0)), {8, 0}));
}

}  // namespace
}  // namespace pardev::testing
