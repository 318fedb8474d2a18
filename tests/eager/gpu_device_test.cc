// GPU devices: memory, streams, variables and errors.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_sync.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/optimizer.h"
#include "pardev/training/sgd.h"
#include "tests/eager/fixture.h"
#include "tests/gpu_double/control.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

// CUBLAS_STATUS_ALLOC_FAILED.
constexpr int kCublasAllocFailed = 3;

// Holds back what comes next on `stream`, so that unordered work overtakes it.
void Stall(void* stream) {
  ASSERT_EQ(cudaLaunchHostFunc(
                static_cast<cudaStream_t>(stream),
                [](void* /*unused*/) {
                  std::this_thread::sleep_for(std::chrono::milliseconds(50));
                },
                nullptr),
            cudaSuccess);
}

absl::Status SlowCopy(const KernelCall& call) {
  Stall(call.stream);
  const KernelInput& x = call.inputs[0];
  const cudaError_t error = cudaMemcpyAsync(
      call.outputs[0].data(), x.data(), x.size() * ElementSize(x.spec().dtype),
      cudaMemcpyDefault, static_cast<cudaStream_t>(call.stream));
  return error == cudaSuccess ? absl::OkStatus() : absl::InternalError("copy");
}

// Runs `work` on a new thread, which has its own stream.
template <typename Work>
auto OnAnotherThread(Work work) {
  decltype(work()) result;
  std::thread([&] { result = work(); }).join();
  return result;
}

class GpuDeviceTest : public EagerTest {
 protected:
  void SetUp() override {
    ASSERT_OK(context_->RegisterOp("SlowCopy", LikeInputs));
    ASSERT_OK(context_->RegisterKernel("SlowCopy", DeviceType::kGpu, SlowCopy));
  }

  // A copy that is ready only well after this returns.
  Tensor Slowly(const Tensor& x) {
    return Must(gpu_->ExecuteOne({"SlowCopy"}, {x}));
  }

  Tensor OnGpu(const std::vector<float>& values) {
    return Must(MakeTensor<float>(*gpu_, values));
  }

  std::shared_ptr<Device> gpu_ = Must(context_->FindDevice("gpu:0"));
};

TEST_F(GpuDeviceTest, HasANameAndTraits) {
  EXPECT_EQ(gpu_->name(), "GPU:0");
  EXPECT_EQ(Must(context_->FindDevice("/device:GPU:0")), gpu_);
  EXPECT_EQ(gpu_->traits().cuda_device, 0);
  EXPECT_FALSE(gpu_->traits().host_memory);
  EXPECT_FALSE(gpu_->traits().runs_on_any_thread);
  EXPECT_EQ(GpuCount(), gpu_double::GpuCount());
  const std::string missing = "gpu:" + std::to_string(GpuCount());
  EXPECT_ERROR(context_->FindDevice(missing), kNotFound, missing);
}

TEST_F(GpuDeviceTest, WithoutADriverSaysSoInOneLineAndCpusWork) {
  PARDEV_REQUIRE_DOUBLE();
  gpu_double::SetGpuCount(0);
  const auto context = Must(Context::Create());
  const absl::Status error = context->FindDevice("gpu:0").status();
  EXPECT_ERROR(error, kFailedPrecondition, "gpu:0", "driver");
  EXPECT_THAT(std::string(error.message()), ::testing::MatchesRegex("[^\n]+"));
  EXPECT_EQ(GpuCount(), 0);
  EXPECT_TRUE(Is(ops::Fill(*context, {DType::kFloat32}, 3), {}, {3}));
}

TEST_F(GpuDeviceTest, CpuWorkNeverCallsCuda) {
  PARDEV_REQUIRE_DOUBLE();
  const int before = gpu_double::CallCount("cudaGetDeviceCount");
  const auto context = Must(Context::Create());
  const auto both =
      Must(context->CreateParallelDevice("custom:0", {"cpu:0", "cpu:1"}));
  EXPECT_TRUE(Are(ops::CollectiveReduce(*both, Scalar(2)), {4, 4}));
  EXPECT_EQ(gpu_double::CallCount("cudaGetDeviceCount"), before);
}

TEST_F(GpuDeviceTest, CopiesToAndFromCpusAndOtherContexts) {
  std::vector<float> values(5'000'003);  // More than is staged at once.
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i);
  const Tensor there =
      Must(gpu_->CopyIn(Must(MakeTensor<float>(*cpu0_, values))));
  EXPECT_EQ(there->device(), gpu_);
  const Tensor back = Must(cpu1_->CopyIn(Slowly(there)));
  EXPECT_EQ(back->device(), cpu1_);
  EXPECT_TRUE(Must(ToVector<float>(back)) == values);

  const auto other = Must(Must(Context::Create())->FindDevice("gpu:0"));
  EXPECT_TRUE(Is(ops::Neg(*other, Slowly(OnGpu({1, 2}))), {2}, {-1, -2}));
  EXPECT_TRUE(Is(cpu0_->CopyIn(OnGpu({})), {0}, {}));
  EXPECT_EQ(OnGpu({1, 2})->Summary(), "[1, 2]");
}

TEST_F(GpuDeviceTest, CopiesBetweenGpusAfterTheWrite) {
  PARDEV_REQUIRE_GPUS(2);
  const auto second = Must(context_->FindDevice("gpu:1"));
  const Tensor sum = Must(ops::Add(*second, Slowly(OnGpu({1, 2})), Scalar(10)));
  EXPECT_EQ(sum->device(), second);
  EXPECT_TRUE(Is(sum, {2}, {11, 12}));
  int current = -1;
  EXPECT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 0);
}

TEST_F(GpuDeviceTest, AnotherThreadUsesATensorAfterItIsWritten) {
  const Tensor x = Must(ops::Reshape(*gpu_, Slowly(OnGpu({3, 4})), {1, 2}));
  const Tensor y = OnAnotherThread([&] { return Must(ops::Square(*gpu_, x)); });
  EXPECT_TRUE(Is(y, {1, 2}, {9, 16}));
}

TEST_F(GpuDeviceTest, MemoryIsNotReusedWhileAnotherStreamReadsIt) {
  Tensor x = OnGpu({3, 4});
  const Tensor copy = OnAnotherThread([&] { return Slowly(x); });
  x.reset();
  const Tensor next = OnGpu({5, 6});
  EXPECT_TRUE(Is(copy, {2}, {3, 4}));
}

TEST_F(GpuDeviceTest, AnUpdateIsInPlaceAndWaitsForReadersOnOtherStreams) {
  const Tensor variable = Must(ops::MakeVariable(*gpu_, OnGpu({1, 2})));
  const Tensor velocity = Must(ops::MakeVariable(*gpu_, OnGpu({0, 0})));
  const auto read = [&] { return Must(ops::ReadVariable(*gpu_, variable)); };
  const void* memory = read()->data();

  const Tensor first = OnAnotherThread([&] { return Slowly(read()); });
  ASSERT_OK(ops::AssignAddVariable(*gpu_, variable, OnGpu({10, 10})));
  EXPECT_TRUE(Is(first, {2}, {1, 2}));

  const Tensor second = OnAnotherThread([&] { return Slowly(read()); });
  ASSERT_OK(ops::ApplyMomentum(*gpu_, {variable, velocity, OnGpu({2, 4})},
                               {.learning_rate = 0.5}));
  EXPECT_TRUE(Is(second, {2}, {11, 12}));
  EXPECT_TRUE(Is(read(), {2}, {10, 10}));
  EXPECT_EQ(read()->data(), memory);
}

TEST_F(GpuDeviceTest, AnUpdateLeavesATensorThatWasReadAlone) {
  const Tensor variable = Must(ops::MakeVariable(*gpu_, Slowly(Scalar(1))));
  const Tensor before = Must(ops::ReadVariable(*gpu_, variable));
  ASSERT_OK(OnAnotherThread(
      [&] { return ops::AssignAddVariable(*gpu_, variable, Scalar(2)); }));
  EXPECT_TRUE(Is(before, {}, {1}));
  EXPECT_TRUE(Is(ops::ReadVariable(*cpu0_, variable), {}, {3}));
  EXPECT_ERROR(ops::AssignVariable(*cpu0_, variable, Scalar(0)),
               kInvalidArgument, "lives on GPU:0");
}

TEST_F(GpuDeviceTest, UpdatesFromManyThreadsAllCount) {
  const Tensor variable = Must(ops::MakeVariable(*gpu_, Scalar(0)));
  const Tensor one = Must(gpu_->CopyIn(Scalar(1)));
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 50; ++i) {
        EXPECT_OK(ops::AssignAddVariable(*gpu_, variable, one));
      }
    });
  }
  threads.clear();
  EXPECT_TRUE(Is(ops::ReadVariable(*gpu_, variable), {}, {200}));
}

TEST_F(GpuDeviceTest, WaitsForASlowFillOnTheCallersStream) {
  const auto both = Parallel({"gpu:0", "gpu:0"});
  const Tensor sevens = OnGpu(std::vector<float>(1000, 7));
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
            cudaSuccess);

  for (Device* device : {gpu_.get(), static_cast<Device*>(both.get())}) {
    // Leaves other values in the block that Allocate will reuse.
    OnGpu(std::vector<float>(1000, -1));
    const Allocation x = Must(gpu_->Allocate({DType::kFloat32, {1000}}));
    const void* source = sevens->data();
    ASSERT_OK(OrderStreamAfterDevice(stream, *gpu_));
    Stall(stream);
    ASSERT_EQ(cudaMemcpyAsync(x.data, source, 4000, cudaMemcpyDefault, stream),
              cudaSuccess);
    ASSERT_OK(OrderDeviceAfterStream(*gpu_, stream));
    EXPECT_TRUE(Is(ops::Add(*device, x.tensor, Scalar(1)), {1000},
                   std::vector<float>(1000, 8)));
  }

  // The other way round.
  const Tensor late = Slowly(sevens);
  const Allocation copy = Must(gpu_->Allocate({DType::kFloat32, {1000}}));
  const void* source = late->data();
  ASSERT_OK(OrderStreamAfterDevice(stream, *gpu_));
  ASSERT_EQ(cudaMemcpyAsync(copy.data, source, 4000, cudaMemcpyDefault, stream),
            cudaSuccess);
  ASSERT_OK(OrderDeviceAfterStream(*gpu_, stream));
  EXPECT_TRUE(Is(copy.tensor, {1000}, std::vector<float>(1000, 7)));

  EXPECT_ERROR(OrderDeviceAfterStream(*cpu0_, stream), kInvalidArgument,
               "CPU:0");
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
}

TEST_F(GpuDeviceTest, AKernelOfTheUserRunsWithItsGpuCurrent) {
  const int last = GpuCount() - 1;
  ASSERT_OK(context_->RegisterOp("Probe", LikeInputs));
  EXPECT_ERROR(gpu_->Execute({"Probe"}, {}), kUnimplemented, "RegisterKernel");
  int current = -1;
  ASSERT_OK(context_->RegisterKernel("Probe", DeviceType::kGpu,
                                     [&](const KernelCall& /*call*/) {
                                       cudaGetDevice(&current);
                                       void* unused = nullptr;
                                       // An error that the kernel overlooks, as
                                       // after a launch with <<<>>>.
                                       cudaMalloc(&unused, size_t{1} << 60);
                                       return absl::OkStatus();
                                     }));
  EXPECT_ERROR(context_->Execute({"Probe"}, {}, "gpu:" + std::to_string(last)),
               kResourceExhausted, "Probe");
  EXPECT_EQ(current, last);
  EXPECT_TRUE(Is(ops::Neg(*gpu_, Scalar(1)), {}, {-1}));
}

TEST_F(GpuDeviceTest, RunningOutOfMemoryIsAnErrorThatPasses) {
  EXPECT_ERROR(ops::Fill(*gpu_, {DType::kFloat64, {int64_t{1} << 40}}, 0),
               kResourceExhausted, "GPU:0", "float64[1099511627776]");
  EXPECT_TRUE(Is(ops::Neg(*gpu_, Scalar(1)), {}, {-1}));
  EXPECT_OK(gpu_->Synchronize());

  const auto small =
      Must(Must(Context::Create({.memory_limit = 1000}))->FindDevice("gpu:0"));
  const auto fill = [&] {
    return ops::Fill(*small, {DType::kUint8, {600}}, 1);
  };
  Tensor held = Must(fill());
  EXPECT_ERROR(fill(), kResourceExhausted, "memory_limit is 1000");
  held.reset();
  EXPECT_OK(fill());
}

TEST_F(GpuDeviceTest, ABadValueFailsEveryReadUntilSynchronizeReportsIt) {
  const Tensor x = Make({1, 2, 3}, {3, 1});
  const Tensor logits = Make({1, 2, 3}, {1, 3});
  struct Bad {
    Op op;
    Tensors inputs;
    std::string phrase;
  };
  const Bad calls[] = {
      {{"Div"},
       {Scalar<int32_t>(1), Make<int32_t>({1, 0}, {2})},
       "integer division by zero"},
      {{"Gather"},
       {x, Make<int8_t>({0, -1}, {2})},
       "the index -1 is out of the range [0, 3)"},
      {{"Gather"},
       {x, Scalar<uint64_t>(std::numeric_limits<uint64_t>::max())},
       "the index 18446744073709551615 "},
      {{"Gather"}, {Make({}, {0, 2}), Scalar<int32_t>(0)}, "[0, 0)"},
      {{"GatherGrad"}, {Make({1}, {1}), x, Scalar<int64_t>(3)}, "the index 3 "},
      {{"SparseSoftmaxCrossEntropy"},
       {logits, Make<int32_t>({1 << 30}, {1})},
       "the label 1073741824 is out of the range [0, 3)"}};
  for (const auto& [op, inputs, phrase] : calls) {
    EXPECT_ERROR(cpu0_->Execute(op, inputs), kInvalidArgument);
    const Tensor result = Must(gpu_->Execute(op, inputs))[0];
    const Tensor derived = Must(ops::Cast(*gpu_, result, DType::kFloat64));
    EXPECT_ERROR(ToVector<double>(derived), kInvalidArgument, op.name, phrase);
    EXPECT_ERROR(cpu0_->CopyIn(result), kInvalidArgument, phrase);
    EXPECT_ERROR(gpu_->Synchronize(), kInvalidArgument, "GPU:0", phrase);
    EXPECT_OK(gpu_->Synchronize());
    EXPECT_TRUE(Is(ops::Neg(*gpu_, Scalar(1)), {}, {-1}));
  }
}

TEST_F(GpuDeviceTest, SynchronizeFindsTheFirstErrorOfAThreadThatHasEnded) {
  ASSERT_OK(OnAnotherThread([&]() -> absl::Status {
    // The rows are empty and the result is dropped, but the index still counts.
    const Tensor index = Slowly(Scalar<int32_t>(9));
    PARDEV_RETURN_IF_ERROR(
        ops::Gather(*gpu_, Make({}, {2, 0}), index).status());
    return ops::Div(*gpu_, index, Scalar<int32_t>(0)).status();
  }));
  EXPECT_ERROR(gpu_->Synchronize(), kInvalidArgument, "the index 9");
}

TEST_F(GpuDeviceTest, ALateErrorFollowsItsValueToAnotherGpu) {
  PARDEV_REQUIRE_GPUS(2);
  const auto second = Must(context_->FindDevice("gpu:1"));
  const Tensor bad =
      Must(ops::Div(*gpu_, Scalar<int32_t>(1), Slowly(Scalar<int32_t>(0))));
  EXPECT_ERROR(ToScalar<int32_t>(Must(second->CopyIn(bad))), kInvalidArgument,
               "Div on GPU:0");
  EXPECT_OK(second->Synchronize());
  EXPECT_ERROR(gpu_->Synchronize(), kInvalidArgument, "by zero");
}

TEST_F(GpuDeviceTest, AParallelDeviceReportsLateErrorsAndGoesOn) {
  const auto both = Parallel({"gpu:0", "gpu:0"});
  ASSERT_OK(ops::Gather(*both, Make({1}, {1}), Scalar<int32_t>(4)));
  EXPECT_ERROR(both->Synchronize(), kInvalidArgument, "the index 4");
  EXPECT_TRUE(Are(ops::CollectiveReduce(*both, Scalar(2)), {4, 4}));
}

TEST_F(GpuDeviceTest, AssertFailsAtTheOp) {
  EXPECT_ERROR(ops::Assert(*gpu_, Slowly(Scalar<bool>(false)), "why"),
               kInvalidArgument, "assertion failed: why");
  EXPECT_OK(gpu_->Synchronize());
}

TEST_F(GpuDeviceTest, AFaultOfTheGpuFailsAllThatFollows) {
  PARDEV_REQUIRE_DOUBLE();
  const Tensor x = OnGpu({1});
  gpu_double::FailNextKernel(0);
  const Tensor y = Must(ops::Neg(*gpu_, x));
  EXPECT_ERROR(ToVector<float>(y), kInternal, "GPU:0");
  EXPECT_ERROR(gpu_->Synchronize(), kInternal, "restart");
  EXPECT_ERROR(gpu_->Synchronize(), kInternal, "restart");
  EXPECT_ERROR(ops::Neg(*gpu_, x), kInternal, "Neg on GPU:0");
  EXPECT_TRUE(Is(ops::Neg(*cpu0_, Scalar(1)), {}, {-1}));
}

TEST_F(GpuDeviceTest, WorkMayOutliveItsDeviceAndContext) {
  PARDEV_REQUIRE_DOUBLE();
  const Tensor zero = Must(gpu_->CopyIn(Scalar<int32_t>(0)));
  gpu_double::Hang(0);
  {
    const auto context = Must(Context::Create());
    const auto gpu = Must(context->FindDevice("gpu:0"));
    EXPECT_OK(ops::Div(*gpu, Scalar<int32_t>(1), Scalar<int32_t>(0)));
  }
  gpu_double::Resume(0);
  EXPECT_TRUE(Is<int32_t>(zero, {}, {0}));
  EXPECT_OK(gpu_->Synchronize());
}

TEST_F(GpuDeviceTest, EachThreadHasACublasHandleThatALaterOneInherits) {
  PARDEV_REQUIRE_DOUBLE();
  // No other test multiplies on this GPU, so its one spare handle is the one
  // that was made with the device.
  const auto gpu = Must(context_->FindDevice("gpu:3"));
  const Tensor x = Make({3}, {1, 1});
  const auto multiply = [&] { return ops::MatMul(*gpu, x, x); };
  const int made_before = gpu_double::CallCount("cublasCreate_v2");
  gpu_double::FailCall("cublasCreate_v2", kCublasAllocFailed);
  EXPECT_TRUE(Is(multiply(), {1, 1}, {9}));
  EXPECT_ERROR(OnAnotherThread(multiply), kResourceExhausted, "MatMul",
               "cuBLAS");

  for (int thread = 0; thread < 3; ++thread) {
    EXPECT_TRUE(Is(OnAnotherThread(multiply), {1, 1}, {9}));
    ASSERT_OK(gpu->Synchronize());
  }
  EXPECT_TRUE(Is(multiply(), {1, 1}, {9}));
  EXPECT_EQ(gpu_double::CallCount("cublasCreate_v2"), made_before + 2);
  EXPECT_EQ(gpu_double::CallCount("cublasDestroy_v2"), 0);
}

TEST_F(GpuDeviceTest, AnAbortWhileAnOutputIsAllocatedFailsTheOp) {
  PARDEV_REQUIRE_DOUBLE();
  namespace cuda = internal::cuda;
  std::shared_ptr<cuda::Stream> writer;
  const Tensor x = OnAnotherThread([&] {
    writer = Must(cuda::CurrentStream(0))->shared_from_this();
    return OnGpu(std::vector<float>(77'777));
  });
  ASSERT_OK(cuda::ReleaseCachedMemory(0, absl::Minutes(1)));
  gpu_double::BeforeCall(
      "cudaMalloc", [&] { writer->Fail(absl::AbortedError("cut short"), 0); });
  EXPECT_ERROR(OnAnotherThread([&] { return ops::Neg(*gpu_, x); }), kAborted,
               "cut short");
}

TEST_F(GpuDeviceTest, ATrainingStepNeverWaitsForTheGpu) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device = Parallel({"gpu:0", "gpu:0"});
  const Tensors weights = {
      Must(ops::MakeVariable(*device, Make({0, 0}, {1, 2})))};
  const auto optimizer =
      Must(CreateSgd(*device, weights, {.learning_rate = 1}));
  const Tensor data = Must(device->CopyIn(Make({5, 2}, {2, 1})));
  const auto step = [&](Replica& replica) -> absl::StatusOr<Tensors> {
    const Tensor rows = Must(MakeTensor<int64_t>(replica.device(), {1}));
    const Tensor labels = Must(MakeTensor<int64_t>(replica.device(), {0}));
    const Tensor batch = Must(ops::Gather(replica, data, rows));
    GradientTape tape(replica);
    PARDEV_RETURN_IF_ERROR(tape.Watch(weights));
    const Tensor logits = Must(
        ops::MatMul(tape, batch, Must(ops::ReadVariable(tape, weights[0]))));
    const Tensor losses =
        Must(ops::SparseSoftmaxCrossEntropy(tape, logits, labels)).loss;
    const Tensor loss = Must(ShareOfMean(tape, losses));
    const Tensors gradients = Must(AllReduceGradients(
        replica, weights, Must(tape.Gradients(loss, weights))));
    PARDEV_RETURN_IF_ERROR(optimizer->Apply(replica, gradients));
    return Tensors();
  };
  gpu_double::Hang(0);
  EXPECT_OK(device->RunAndPack(step, {.timeout = absl::Seconds(20)}));
  gpu_double::Resume(0);
  EXPECT_TRUE(Is(ops::ReadVariable(*device, weights[0]), {1, 2}, {1, -1}));
}

}  // namespace
}  // namespace pardev::testing
