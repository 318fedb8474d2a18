// What TensorFlow's parallel device does in C++, on a strict device.

#include <atomic>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

constexpr char kName[] = "/job:localhost/replica:0/task:0/device:CUSTOM:0";
constexpr char kCpu0[] = "/job:localhost/replica:0/task:0/device:CPU:0";
constexpr char kCpu1[] = "/job:localhost/replica:0/task:0/device:CPU:1";

class TensorFlowBehaviourTest : public EagerTest {
 protected:
  std::shared_ptr<ParallelDevice> Register(
      const std::vector<std::string>& components = {kCpu0, kCpu1},
      const char* name = kName) {
    return Must(
        context_->CreateParallelDevice(name, components, {.strict = true}));
  }

  absl::StatusOr<Tensors> Place(const Op& op, absl::Span<const Tensor> inputs,
                                const char* device = kName) {
    return context_->Execute(op, inputs, device);
  }

  Tensor PlaceOne(const Op& op, absl::Span<const Tensor> inputs,
                  const char* device = kName) {
    return Must(Place(op, inputs, device)).at(0);
  }

  Tensor Pack(float a, float b) {
    return PlaceOne({"ParallelPack"}, {Scalar(a), Scalar(b)});
  }

  void CheckVariable() {
    const Tensor variable = PlaceOne(
        {"VarHandleOp", {{"dtype", DType::kFloat32}, {"shape", Shape()}}}, {});
    EXPECT_OK(Place({"AssignVariableOp"}, {variable, Pack(20, 20)}));
    EXPECT_TRUE(Are(PlaceOne({"ReadVariableOp"}, {variable}), {20, 20}));
    EXPECT_OK(Place({"AssignAddVariableOp"}, {variable, Pack(3, -2)}));
    EXPECT_TRUE(Are(PlaceOne({"ReadVariableOp"}, {variable}), {23, 18}));
    EXPECT_OK(Place({"DestroyResourceOp"}, {variable}));
  }

  static Op Collective(const char* merge_op) {
    return {"CollectiveReduce",
            {{"merge_op", merge_op},
             {"final_op", "Id"},
             {"group_size", 2},
             {"group_key", 0},
             {"instance_key", 0}}};
  }
};

TEST_F(TensorFlowBehaviourTest, Variable) {
  Register();
  CheckVariable();
}

TEST_F(TensorFlowBehaviourTest, VariableOnARepeatedDevice) {
  Register({kCpu0, kCpu0});
  CheckVariable();
}

TEST_F(TensorFlowBehaviourTest, CopiesAreExplicit) {
  const auto device = Register();
  EXPECT_ERROR(device->CopyIn(Scalar(3)), kUnimplemented);
  const Tensor packed = Pack(3, 3);
  EXPECT_TRUE(Are(packed, {3, 3}));
  EXPECT_ERROR(cpu0_->CopyIn(packed), kUnimplemented);
  EXPECT_ERROR(Place({"Add"}, {packed, Scalar(1)}), kInvalidArgument,
               "First pack non-parallel tensors for each device");
  // Only a constant reaches every component by itself.
  EXPECT_TRUE(Are(MakeScalar(*device, 4.0F), {4, 4}));
}

TEST_F(TensorFlowBehaviourTest, PlacementIsExplicit) {
  Register();
  EXPECT_ERROR(context_->Execute({"Neg"}, {Pack(1, 2)}), kInternal,
               "must be placed on the parallel device explicitly");
}

TEST_F(TensorFlowBehaviourTest, CopyOffSharesASingleComponent) {
  Register({kCpu0});
  const Tensor x = Scalar(3);
  const Tensor copy = Must(cpu1_->CopyIn(PlaceOne({"ParallelPack"}, {x})));
  EXPECT_TRUE(Is(copy, {}, {3}));
  EXPECT_EQ(copy->data(), x->data());
}

TEST_F(TensorFlowBehaviourTest, ComponentsDifferInShape) {
  const auto device = Register();
  const Tensor ragged =
      PlaceOne({"ParallelPack"}, {Make({3, 4}, {2}), Make({5, 6, 7}, {3})});
  EXPECT_EQ(Must(ragged->shape()), Shape{-1});
  const Tensor mixed = Must(device->Pack({Scalar(2), Make({3, 4}, {2})}));
  EXPECT_ERROR(mixed->shape(), kUnimplemented, "rank");
  const Tensor size = PlaceOne({"Size"}, {mixed});
  EXPECT_EQ(Must(size->shape()), Shape());
  EXPECT_TRUE(Are<int64_t>(size, {1, 2}));
}

TEST_F(TensorFlowBehaviourTest, NestedDevices) {
  const auto inner = Register();
  Register({kName, "cpu:2"}, "custom:1");
  const Tensor a =
      PlaceOne({"ParallelPack"}, {Pack(1, 2), Scalar(3)}, "custom:1");
  const Tensor b =
      PlaceOne({"ParallelPack"}, {Pack(3, 3), Scalar(3)}, "custom:1");
  const Tensor product = PlaceOne({"Mul"}, {a, b}, "custom:1");
  const Tensors outer_parts =
      Must(Place({"ParallelUnpack"}, {product}, "custom:1"));
  ASSERT_EQ(outer_parts.size(), 2);
  EXPECT_EQ(outer_parts[0]->device().get(), inner.get());
  EXPECT_EQ(outer_parts[1]->device()->name(), "CPU:2");
  EXPECT_TRUE(Is(outer_parts[1], {}, {9}));
  const Tensors parts = Must(
      Place({"ParallelUnpack", {{"num_components", 2}}}, {outer_parts[0]}));
  ASSERT_EQ(parts.size(), 2);
  EXPECT_TRUE(Is(parts[0], {}, {3}));
  EXPECT_TRUE(Is(parts[1], {}, {6}));
  EXPECT_EQ(parts[0]->device(), cpu0_);
  EXPECT_EQ(parts[1]->device(), cpu1_);
}

TEST_F(TensorFlowBehaviourTest, InvalidPacking) {
  Register({kCpu0});
  const Tensor packed = PlaceOne({"ParallelPack"}, {Scalar(1)});
  EXPECT_ERROR(Place({"ParallelPack"}, {Scalar(1), Scalar(2)}),
               kInvalidArgument);
  EXPECT_ERROR(Place({"ParallelUnpack", {{"num_components", 2}}}, {packed}),
               kInvalidArgument);
  EXPECT_ERROR(Place({"ParallelPack"}, {packed}), kInvalidArgument);
  EXPECT_ERROR(Place({"ParallelUnpack"}, {Scalar(1)}), kInvalidArgument);
}

TEST_F(TensorFlowBehaviourTest, ComponentsMustAgree) {
  const auto device = Register();
  EXPECT_ERROR(device->Pack({Scalar(1), Scalar<int32_t>(1)}), kInternal,
               "the same dtype");
  EXPECT_ERROR(context_->CreateParallelDevice("custom:1", {}), kInternal,
               "at least one component");
  ASSERT_OK(context_->RegisterFunction(
      "RankOutputs", [&](FunctionScope& scope, auto&&...) {
        return Tensors(scope.replica()->rank(), Scalar(1));
      }));
  EXPECT_ERROR(Place({"RankOutputs"}, {}), kInternal,
               "different numbers of tensors");
}

TEST_F(TensorFlowBehaviourTest, CollectiveSyncAndAsync) {
  const auto device = Register();
  EXPECT_TRUE(Are(PlaceOne(Collective("Add"), {Pack(1, 2)}), {3, 3}));
  Execution first = device->StartExecute(Collective("Add"), {Pack(1, 2)});
  Execution second = device->StartExecute(Collective("Add"), {Pack(3, 4)});
  EXPECT_TRUE(Are(Must(second.Join()).at(0), {7, 7}));
  EXPECT_TRUE(Are(Must(first.Join()).at(0), {3, 3}));
}

TEST_F(TensorFlowBehaviourTest, CollectiveInAFunction) {
  Register();
  ASSERT_OK(context_->RegisterFunction(
      "Product", [](FunctionScope& scope, auto inputs, const Attributes&) {
        return scope.Execute(Collective("Mul"), inputs);
      }));
  EXPECT_TRUE(Are(PlaceOne({"Product"}, {Pack(7, 9)}), {63, 63}));
}

TEST_F(TensorFlowBehaviourTest, Summary) {
  Register();
  EXPECT_THAT(Pack(3, 3)->Summary(), ::testing::HasSubstr("\"CPU:0\": 3"));
}

TEST_F(TensorFlowBehaviourTest, WorksAfterAnError) {
  const auto device = Register();
  const Tensor variable = Must(ops::MakeVariable(*device));
  EXPECT_ERROR(ops::ReadVariable(*device, variable), kFailedPrecondition);
  EXPECT_OK(ops::MakeVariable(*device));
}

TEST_F(TensorFlowBehaviourTest, StartsWithTheCallersStopToken) {
  const auto device = Register();
  const std::stop_source source;
  Execution execution = device->StartExecute(
      {"VarHandleOp"}, {}, {.stop_token = source.get_token()});
  EXPECT_EQ(Must(Must(execution.Join()).at(0)->shape()), Shape());
}

TEST_F(TensorFlowBehaviourTest, AnErrorCancelsPeersAndJoinWaitsForAll) {
  const auto device = Register();
  std::atomic<int> entered = 0;
  std::atomic<int> left = 0;
  ASSERT_OK(context_->RegisterFunction(
      "AssertThenSum", [&](FunctionScope& scope,
                           absl::Span<const Tensor> inputs, const Attributes&) {
        ++entered;
        while (entered % 2 != 0) std::this_thread::yield();
        const absl::Status checked = ops::Assert(scope, inputs[1]);
        absl::StatusOr<Tensors> result =
            checked.ok() ? scope.Execute(Collective("Add"), {inputs[0]})
                         : checked;
        ++left;
        return result;
      }));
  const auto run = [&](bool a, bool b) {
    return device
        ->StartExecute(
            {"AssertThenSum"},
            {Pack(1, 2), Must(device->ScalarsFromSequence<bool>({a, b}))})
        .Join();
  };
  const Tensors outputs = Must(run(true, true));
  ASSERT_EQ(outputs.size(), 1);
  EXPECT_TRUE(Are(outputs[0], {3, 3}));
  EXPECT_ERROR(run(true, false), kInvalidArgument, "assertion failed", "CPU:1");
  EXPECT_EQ(left, 4);
  EXPECT_ERROR(run(false, true), kInvalidArgument, "assertion failed", "CPU:0");
  EXPECT_EQ(left, 6);
}

TEST_F(TensorFlowBehaviourTest, ScalarsAndDeviceIds) {
  const auto device = Register();
  EXPECT_TRUE(Are(device->ScalarsFromSequence<float>({10, 11}), {10, 11}));
  EXPECT_TRUE(
      Are<int32_t>(device->ScalarsFromSequence<int32_t>({5, 6}), {5, 6}));
  EXPECT_ERROR(device->ScalarsFromSequence<float>({1, 2, 3}), kInvalidArgument);
  EXPECT_TRUE(Are<int32_t>(device->DeviceIds(), {0, 1}));
}

TEST_F(TensorFlowBehaviourTest, Registration) {
  const auto device = Register();
  for (const char* name :
       {"custom", "/device:CUSTOM:*", "/job:localhost/task:0"}) {
    EXPECT_ERROR(context_->RegisterDevice(name, device), kInvalidArgument,
                 name);
  }
  EXPECT_ERROR(context_->RegisterDevice("custom:0", device), kAlreadyExists,
               "CUSTOM:0");
  EXPECT_ERROR(context_->CreateParallelDevice(kName, {kCpu0}), kAlreadyExists,
               "CUSTOM:0");
  const auto other = Register({kCpu0, kCpu1}, "custom:1");
  EXPECT_ERROR(
      context_->Execute({"Add"}, {Pack(1, 2), Must(MakeScalar(*other, 1.0F))}),
      kInvalidArgument, "CUSTOM:0", "CUSTOM:1");
}

}  // namespace
}  // namespace pardev::testing
