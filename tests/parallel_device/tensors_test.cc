// Packing, mirroring, nesting, and collectives on tensors.

#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "pardev/hosts/eager/ops.h"
#include "tests/parallel_device/fixture.h"
#include "tests/support/opaque_device.h"

namespace pardev::testing {
namespace {

using TensorsTest = ParallelDeviceTest;

TEST_F(TensorsTest, PackPlacesComponentsAndUnpackSharesThem) {
  const auto device = MakeDevice(2);
  ASSERT_OK_AND_ASSIGN(Tensor a, MakeTensor<int32_t>(*Cpu(0), {1, 2}));
  ASSERT_OK_AND_ASSIGN(Tensor b, MakeTensor<int32_t>(*Cpu(5), {3}));
  ASSERT_OK_AND_ASSIGN(Tensor packed, device->Pack({a, b}));
  EXPECT_EQ(packed->shape().value(), Shape{-1});
  EXPECT_EQ(packed->Summary(), R"({"CPU:0": [1, 2], "CPU:1": [3]})");
  ASSERT_OK_AND_ASSIGN(Tensors parts, device->Unpack(packed));
  EXPECT_EQ(parts[0], a);
  EXPECT_EQ(parts[1]->device(), Cpu(1));
  EXPECT_EQ(ValuesOf(device->DeviceIds()), (Values{{0}, {1}}));
}

TEST_F(TensorsTest, RefusesNull) {
  const auto device = MakeDevice(1);
  EXPECT_ERROR(device->Pack({nullptr}), kInvalidArgument, "null");
  EXPECT_ERROR(device->Unpack(nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(device->Execute({"Neg"}, {nullptr}), kInvalidArgument, "null");
  EXPECT_ERROR(device->AllReduce(nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(ToVector<float>(nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(ParallelDevice::Create({nullptr}), kInvalidArgument, "null");
}

TEST_F(TensorsTest, CopiesOffOnlyEqualComponents) {
  const auto device = MakeDevice(2);
  EXPECT_EQ(ToScalar<int32_t>(PackValues(*device, {{4}, {4}})).value(), 4);
  EXPECT_ERROR(ToScalar<int32_t>(PackValues(*device, {{4}, {5}})),
               kFailedPrecondition, "[4] and [5]", "CPU:1", "unpack");
  EXPECT_ERROR(ToVector<int32_t>(PackValues(*device, {{4}, {4, 4}})),
               kFailedPrecondition, "int32[1] and int32[2]", "unpack");
  EXPECT_ERROR(ToScalar<float>(PackValues(*device, {{4}, {4}})),
               kInvalidArgument, "int32[1] as float32");
}

TEST_F(TensorsTest, SummariesAreShort) {
  EXPECT_EQ(Zeros(*Cpu(0), {DType::kInt8, {1000, 4}})->Summary(),
            "[[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, ...], ...]");
  EXPECT_LT(Zeros(*Cpu(0), {DType::kBool, {1 << 30, 0}})->Summary().size(), 50);
}

TEST_F(TensorsTest, MirrorsAVariableAsItWasAtTheLaunch) {
  const auto device = MakeDevice(2);
  ASSERT_OK_AND_ASSIGN(Tensor variable,
                       Cpu(0)->ExecuteOne({"VarHandleOp"}, {}));
  const auto assign = [&](int32_t value) {
    return Cpu(0)->Execute({"AssignVariableOp"},
                           {variable, MakeScalar(*Cpu(0), value).value()});
  };
  ASSERT_OK(assign(1));
  Execution blocker = device->StartRun(AwaitStop);
  Execution read = device->StartExecute({"ReadVariableOp"}, {variable});
  ASSERT_OK(assign(2));
  blocker.Cancel();
  EXPECT_EQ(ValuesOf(read.Join().value()[0]), (Values{{1}, {1}}));
}

TEST_F(TensorsTest, RunAndPackPacksEachReplicasResults) {
  const auto device = MakeDevice(3);
  const Tensor x = PackValues(*device, {{1}, {2}, {3}});
  const auto step = [&](Replica& replica) -> absl::StatusOr<Tensors> {
    PARDEV_ASSIGN_OR_RETURN(Tensor square, ops::Mul(replica, x, x));
    PARDEV_ASSIGN_OR_RETURN(Tensor sum, replica.AllReduce(square));
    return Tensors{square, sum, x};
  };
  for (const auto& results :
       {device->RunAndPack(step), device->StartRunAndPack(step).Join()}) {
    ASSERT_OK(results);
    EXPECT_EQ(ValuesOf(results->at(0)), (Values{{1}, {4}, {9}}));
    EXPECT_EQ(ValuesOf(results->at(1)), Values(3, {14}));
    EXPECT_EQ(ValuesOf(results->at(2)), ValuesOf(x));
  }
}

TEST_F(TensorsTest, TheCallerStandsInOnlyWhereAnyThreadWillDo) {
  const auto caller_runs_rank_0 = [](ParallelDevice& device) {
    std::thread::id first;
    EXPECT_OK(device.Run([&](Replica& replica) {
      if (replica.rank() == 0) first = std::this_thread::get_id();
      return absl::OkStatus();
    }));
    return first == std::this_thread::get_id();
  };
  EXPECT_TRUE(caller_runs_rank_0(*MakeDevice(2)));
  EXPECT_FALSE(caller_runs_rank_0(
      *MakeDevice(1, {.threads = {{.stack_size = 4 << 20}}})));
  EXPECT_FALSE(caller_runs_rank_0(
      *ParallelDevice::Create({std::make_shared<OpaqueDevice>("X:0", Cpu(0))})
           .value()));
}

// Every layout has three replicas.
class LayoutTest : public ParallelDeviceTest,
                   public ::testing::WithParamInterface<std::string> {
 protected:
  std::shared_ptr<ParallelDevice> MakeLayout() {
    std::vector<std::shared_ptr<Device>> components = {Cpu(0), Cpu(1), Cpu(2)};
    if (GetParam() == "Repeated") components = {Cpu(0), Cpu(0), Cpu(0)};
    if (GetParam() == "Nested") components = {MakeDevice(2), Cpu(2)};
    if (GetParam() == "Opaque") {
      components[1] = std::make_shared<OpaqueDevice>("X:0", Cpu(1));
    }
    return ParallelDevice::Create(components).value();
  }

  const std::shared_ptr<ParallelDevice> device_ = MakeLayout();
};

INSTANTIATE_TEST_SUITE_P(, LayoutTest,
                         ::testing::Values("Plain", "Repeated", "Nested",
                                           "Opaque"),
                         [](const auto& test) { return test.param; });

TEST_P(LayoutTest, RunsEveryCollective) {
  const Values input = {{1, 2, 3}, {10, 20, 30}, {100, 200, 300}};
  const Tensor x = PackValues(*device_, input);
  EXPECT_EQ(ValuesOf(device_->AllReduce(x)), Values(3, {111, 222, 333}));
  EXPECT_EQ(ValuesOf(device_->Reduce(x, Reduction::kMax, 1)),
            (Values{input[0], input[2], input[2]}));
  EXPECT_EQ(ValuesOf(device_->Broadcast(x, 1)), Values(3, input[1]));
  EXPECT_EQ(ValuesOf(device_->ReduceScatter(x, Reduction::kMean)),
            (Values{{37}, {74}, {111}}));
  EXPECT_EQ(ValuesOf(device_->AllToAll(x)),
            (Values{{1, 10, 100}, {2, 20, 200}, {3, 30, 300}}));
  EXPECT_OK(device_->Barrier());
  EXPECT_EQ(ValuesOf(device_->ExecuteOne({"CollectiveReduce"}, {x})),
            Values(3, {111, 222, 333}));
  EXPECT_EQ(ValuesOf(x), input);

  const Tensor ragged = PackValues(*device_, {{1, 2}, {}, {3}});
  EXPECT_EQ(ValuesOf(device_->AllGather(ragged)), Values(3, {1, 2, 3}));
  EXPECT_EQ(ValuesOf(device_->SendReceive(ragged, 0, 1)),
            (Values{{1, 2}, {1, 2}, {3}}));
  EXPECT_EQ(ValuesOf(device_->AllGather(device_->DeviceIds().value())),
            Values(3, {0, 1, 2}));
}

TEST_P(LayoutTest, MirrorsPlainInputsAndRepacks) {
  const Tensor x = PackValues(*device_, {{1}, {2}, {3}});
  ASSERT_OK_AND_ASSIGN(Tensor ten, MakeScalar<int32_t>(*Cpu(7), 10));
  EXPECT_EQ(ValuesOf(ops::Add(*device_, x, ten)), (Values{{11}, {12}, {13}}));
  EXPECT_EQ(ValuesOf(device_->AllReduce(ten)), Values(3, {30}));
  ASSERT_OK_AND_ASSIGN(Tensors parts, device_->Unpack(x));
  ASSERT_EQ(parts.size(), device_->components().size());
  EXPECT_EQ(parts[0]->device(), device_->components()[0]);
  EXPECT_EQ(ValuesOf(device_->Pack(parts)), ValuesOf(x));
}

TEST_P(LayoutTest, EmptyTensorsKeepTheirShape) {
  const auto shape_of = [](const absl::StatusOr<Tensor>& tensor) {
    return tensor.value()->shape().value();
  };
  for (const Shape& shape : {Shape{0}, Shape{3, 0, 2}}) {
    const Tensor x = Zeros(*device_, {DType::kFloat32, shape});
    EXPECT_EQ(shape_of(device_->AllReduce(x)), shape);
    EXPECT_EQ(shape_of(device_->Reduce(x, Reduction::kSum, 2)), shape);
    EXPECT_EQ(shape_of(device_->Broadcast(x)), shape);
    EXPECT_EQ(shape_of(device_->AllToAll(x)), shape);
    EXPECT_EQ(shape_of(device_->SendReceive(x, 2, 0)), shape);
    EXPECT_EQ(shape_of(device_->AllGather(x))[0], 3 * shape[0]);
    EXPECT_EQ(shape_of(device_->ReduceScatter(x))[0], shape[0] / 3);
  }
}

TEST_F(TensorsTest, SixtyFourDevicesWork) {
  const auto device = MakeDevice(64);
  ExpectWorks(*device);
  EXPECT_EQ(ValuesOf(device->AllReduce(
                PackValues(*device, Values(64, std::vector(10007, 2))))),
            Values(64, std::vector(10007, 128)));
}

TEST_F(TensorsTest, RefusesWhatIsPastALimit) {
  using Devices = std::vector<std::shared_ptr<Device>>;
  EXPECT_ERROR(ParallelDevice::Create(Devices(kMaxDevices + 1, Cpu(0))),
               kInvalidArgument, "1025", "1024");
  EXPECT_ERROR(ParallelDevice::Create(Devices(513, MakeDevice(2))),
               kInvalidArgument, "1026", "1024");
  for (const int max_pending : {0, kMaxPendingExecutions + 1}) {
    EXPECT_ERROR(ParallelDevice::Create({Cpu(0)}, {.max_pending = max_pending}),
                 kInvalidArgument, "max_pending", "4096");
  }
  EXPECT_ERROR(
      ParallelDevice::Create({Cpu(0)}, {.timeout = absl::ZeroDuration()}),
      kInvalidArgument, "timeout");
  EXPECT_ERROR(ParallelDevice::Create({Cpu(0)}, {.threads = {{}, {}}}),
               kInvalidArgument, "2 threads for 1");

  const auto device = MakeDevice(2);
  const auto sum = [&](const Shape& shape) {
    return device->Run([&](Replica& replica) {
      double value = 0;
      return replica.communicator().value()->AllReduce(
          &value, &value, {DType::kFloat64, shape});
    });
  };
  EXPECT_OK(sum(Shape(kMaxRank, 1)));
  EXPECT_ERROR(sum(Shape(kMaxRank + 1, 1)), kInvalidArgument, "65", "64");
  EXPECT_ERROR(sum({kMaxElements + 1}), kInvalidArgument, "2^48");
  EXPECT_ERROR(sum({int64_t{1} << 32, int64_t{1} << 32}), kInvalidArgument,
               "2^48");
  EXPECT_ERROR(sum({0, INT64_MAX, INT64_MAX}), kInvalidArgument, "2^48");
  EXPECT_ERROR(sum({-1, -1}), kInvalidArgument, "negative");
  ExpectWorks(*device);
}

}  // namespace
}  // namespace pardev::testing
