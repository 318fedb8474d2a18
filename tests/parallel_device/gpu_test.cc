// Parallel devices over GPUs: the choice of a back end, collectives on tensors
// and late errors. The failure suite runs here too.

#include <cuda_runtime_api.h>

#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/nccl/nccl_factory.h"
#include "gpu/stream.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "tests/gpu_double/control.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"

namespace pardev::testing {

using enum BackendKind;

std::vector<Layout> Layouts() {
  return {{"CudaOnOneGpu", {"gpu:0", "gpu:0", "gpu:0", "gpu:0"}, kCuda},
          {"Cuda", {"gpu:0", "gpu:1", "gpu:2", "gpu:3"}, kCuda},
          {"Nccl", {"gpu:0", "gpu:1", "gpu:2", "gpu:3"}, kNccl},
          {"Mixed", {"cpu:0", "gpu:0", "cpu:1", "gpu:0"}, kSharedMemory}};
}

namespace {

using GpuTensorsTest = FailureTest;

TEST_P(GpuTensorsTest, EveryCollective) {
  const auto device = MakeDevice(2);
  const Tensor x = PackValues(*device, {{1, 2}, {10, 20}});
  EXPECT_EQ(ValuesOf(device->AllReduce(x)), Values(2, {11, 22}));
  EXPECT_EQ(ValuesOf(device->Reduce(x, Reduction::kSum, 1)),
            (Values{{1, 2}, {11, 22}}));
  EXPECT_EQ(ValuesOf(device->Broadcast(x, 1)), Values(2, {10, 20}));
  EXPECT_EQ(ValuesOf(device->AllGather(PackValues(*device, {{1}, {2, 3}}))),
            Values(2, {1, 2, 3}));
  EXPECT_EQ(ValuesOf(device->ReduceScatter(x)), (Values{{11}, {22}}));
  EXPECT_EQ(ValuesOf(device->AllToAll(x)), (Values{{1, 10}, {2, 20}}));
  EXPECT_EQ(ValuesOf(device->SendReceive(x, 0, 1)), Values(2, {1, 2}));
  EXPECT_EQ(ValuesOf(device->AllReduce(PackValues(*device, {{}, {}}))),
            Values(2));
  EXPECT_EQ(ValuesOf(x), (Values{{1, 2}, {10, 20}}));
  EXPECT_OK(device->Synchronize());
}

// Each step frees its input while the work of the slow GPU is still to come.
TEST_P(GpuTensorsTest, AChainOfCallsBehindASlowGpu) {
  const auto device = MakeDevice(3);
  gpu_double::Delay(0, std::chrono::microseconds(200));
  const Tensor start = PackValues(*device, {{1}, {2}, {4}});
  const auto results =
      device->RunAndPack([&](Replica& r) -> absl::StatusOr<Tensors> {
        Tensor x = start;
        for (int step = 0; step < 10; ++step) {
          x = r.SendReceive(x, (r.rank() + 1) % 3, (r.rank() + 2) % 3).value();
        }
        Tensor sum = x;
        for (int step = 0; step < 10; ++step) sum = r.AllReduce(sum).value();
        return Tensors{x, sum};
      });
  EXPECT_EQ(ValuesOf(results.value()[0]), (Values{{4}, {1}, {2}}));
  EXPECT_EQ(ValuesOf(results.value()[1]), Values(3, {7 * 19683}));
}

INSTANTIATE_TEST_SUITE_P(On, GpuTensorsTest, ::testing::ValuesIn(Layouts()),
                         ::testing::PrintToStringParamName());

class GpuDeviceTest : public ParallelDeviceTest {
 protected:
  absl::StatusOr<std::shared_ptr<ParallelDevice>> Create(
      const std::vector<std::string>& names,
      const ParallelDeviceOptions& options = {}) {
    std::vector<std::shared_ptr<Device>> components;
    components.reserve(names.size());
    for (const std::string& name : names) {
      components.push_back(context_->FindDevice(name).value());
    }
    return ParallelDevice::Create(components, options);
  }

  // The back end of a device that works, as its communicators name it.
  std::string Chosen(const std::vector<std::string>& names,
                     const ParallelDeviceOptions& options = {}) {
    const auto device = Create(names, options).value();
    ExpectWorks(*device);
    const absl::string_view name = BackendName(device->backend());
    EXPECT_OK(device->Run([&](Replica& replica) {
      EXPECT_EQ(replica.communicator().value()->backend(), name);
      return absl::OkStatus();
    }));
    return std::string(name);
  }
};

TEST_F(GpuDeviceTest, TheChoiceWithOneGpu) {
  PARDEV_REQUIRE_GPUS(1);
  EXPECT_EQ(Chosen({"cpu:0", "cpu:1"}), "shared_memory");
  EXPECT_EQ(Chosen({"cpu:0", "gpu:0"}), "shared_memory");
  EXPECT_EQ(Chosen({"gpu:0"}), "cuda");
  EXPECT_EQ(Chosen({"gpu:0", "gpu:0"}), "cuda");
  EXPECT_EQ(Chosen({"gpu:0", "gpu:0"}, {.backend = kSharedMemory}),
            "shared_memory");
}

class NcclDeviceTest : public GpuDeviceTest {
 protected:
  void SetUp() override {
    PARDEV_REQUIRE_DOUBLE();
    const absl::Status loads = internal::CheckNcclLoads();
    if (absl::IsUnimplemented(loads)) GTEST_SKIP() << loads;
  }
};

TEST_F(NcclDeviceTest, TheChoiceWithPeerAccess) {
  EXPECT_ERROR(Create({"gpu:0", "gpu:0"}, {.backend = kNccl}), kInvalidArgument,
               "\"nccl\"");
  EXPECT_EQ(Chosen({"gpu:0", "gpu:1"}), "nccl");
  EXPECT_EQ(Chosen({"gpu:0", "gpu:1"}, {.native_reductions = true}), "nccl");
  EXPECT_EQ(Chosen({"gpu:0", "gpu:1"}, {.deterministic = true}), "cuda");
  EXPECT_EQ(Chosen({"gpu:0", "gpu:1", "gpu:0"}), "cuda");
}

// No other test joins these two GPUs, since peer access lasts.
TEST_F(NcclDeviceTest, TheChoiceWithoutPeerAccess) {
  gpu_double::SetGpuCount(8);
  gpu_double::SetPeerAccess(false);
  EXPECT_EQ(Chosen({"gpu:6", "gpu:7"}, {.deterministic = true}), "nccl");
  EXPECT_EQ(Chosen({"gpu:6", "gpu:7", "gpu:6"}), "shared_memory");
  EXPECT_ERROR(Create({"gpu:6", "gpu:7"}, {.backend = kCuda}),
               kFailedPrecondition, "\"cuda\"", "gpu:6", "gpu:7");
}

// In a new process, which has not loaded NCCL yet.
TEST_F(GpuDeviceTest, TheChoiceWithoutNccl) {
  PARDEV_REQUIRE_DOUBLE();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto choose = [&] {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread reads it yet.
    setenv("PARDEV_NCCL_LIBRARY", "/dev/null/libnccl.so.2", 1);
    std::cerr << Chosen({"gpu:0", "gpu:1"}) << "; "
              << Create({"gpu:0", "gpu:1"}, {.backend = kNccl}).status();
    std::_Exit(0);
  };
  EXPECT_EXIT(choose(), ::testing::ExitedWithCode(0),
              "cuda; .*cannot use the back end \"nccl\"");
}

TEST_F(GpuDeviceTest, ImpossibleChoices) {
  PARDEV_REQUIRE_GPUS(1);
  for (const BackendKind backend : {kCuda, kNccl}) {
    EXPECT_ERROR(Create({"gpu:0", "cpu:0"}, {.backend = backend}),
                 kInvalidArgument, std::string(BackendName(backend)),
                 "rank 1 (CPU:0) is not a GPU");
  }
  EXPECT_ERROR(
      Create({"gpu:0"}, {.deterministic = true, .native_reductions = true}),
      kInvalidArgument, "deterministic", "native_reductions");
}

TEST_F(GpuDeviceTest, ACollectiveDoesNotWaitForTheGpu) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device = Create({"gpu:0", "gpu:1"}, {.backend = kCuda}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::Hang(1);
  const auto sum = device->AllReduce(x);
  const auto sent = device->SendReceive(x, 1, 0);
  gpu_double::Resume(1);
  EXPECT_EQ(ValuesOf(sum), Values(2, {3}));
  EXPECT_EQ(ValuesOf(sent), Values(2, {2}));
}

TEST_F(GpuDeviceTest, TheDeviceRecoversFromAFailedLaunch) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device = Create({"gpu:0", "gpu:0"}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::FailCall("cudaLaunchKernel", cudaErrorLaunchOutOfResources);
  EXPECT_ERROR(device->AllReduce(x), kInternal, "all_reduce", "GPU:0");
  ExpectWorks(*device);
  EXPECT_OK(device->Synchronize());
}

TEST_F(GpuDeviceTest, SynchronizeReportsALateError) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device = Create({"gpu:0", "gpu:1"}, {.backend = kCuda}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::Hang(1);
  gpu_double::FailNextKernel(1);
  ASSERT_OK(device->AllReduce(x));
  gpu_double::Resume(1);
  EXPECT_ERROR(device->Synchronize(), kInternal, "rank 1 (GPU:1)");
}

TEST_F(GpuDeviceTest, SynchronizeGivesUpOnAGpuThatHangs) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device =
      Create({"gpu:0", "gpu:0"}, {.timeout = absl::Milliseconds(500)}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::Hang(0);
  const auto sum =
      device->AllReduce(x, Reduction::kSum, {.timeout = absl::Minutes(1)});
  EXPECT_ERROR(device->Synchronize(), kDeadlineExceeded, "GPU:0");
  gpu_double::Resume(0);
  EXPECT_EQ(ValuesOf(sum), Values(2, {3}));
}

TEST_F(GpuDeviceTest, AReadOnAHungGpuHasTheDevicesTimeout) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device =
      Create({"gpu:0", "gpu:0"}, {.timeout = absl::Seconds(3)}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::Hang(0);
  const auto sum = device->AllReduce(x);
  EXPECT_ERROR(ToVector<int32_t>(device->Unpack(sum.value()).value()[0]),
               kDeadlineExceeded, "gpu:0", "3s");
  gpu_double::Resume(0);
  EXPECT_EQ(ValuesOf(sum), Values(2, {3}));
}

TEST_F(GpuDeviceTest, ReadsAndPacingOnAHungGpuCanBeCancelled) {
  PARDEV_REQUIRE_DOUBLE();
  const auto device = Create({"gpu:0", "gpu:0"}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::Hang(0);
  std::stop_source stop;
  std::barrier started(2, [&]() noexcept { stop.request_stop(); });
  const auto work = [&](Replica& replica) {
    const Tensor mine = replica.Local(x).value();
    started.arrive_and_wait();
    absl::Status status;
    if (replica.rank() == 0) status = ToVector<int32_t>(mine).status();
    while (status.ok()) status = ops::Neg(replica.device(), mine).status();
    EXPECT_ERROR(status, kCancelled, "waited for gpu:0");
    return status;
  };
  EXPECT_ERROR(device->Run(work, {.stop_token = stop.get_token()}), kCancelled);
  gpu_double::Resume(0);
  ExpectWorks(*device);
}

TEST_F(GpuDeviceTest, ARepeatedGpuGetsOneCopy) {
  PARDEV_REQUIRE_GPUS(2);
  const auto device = Create({"gpu:0", "gpu:1", "gpu:1"}).value();
  const auto x = device->CopyIn(MakeTensor<int32_t>(*Cpu(0), {7}).value());
  EXPECT_EQ(ValuesOf(x), Values(3, {7}));
  const Tensors parts = device->Unpack(*x).value();
  EXPECT_EQ(parts[1]->data(), parts[2]->data());
}

TEST_F(NcclDeviceTest, EachCallNamesItsAlgorithm) {
  const auto algorithm = [&](BackendKind backend, int count, Reduction how) {
    const auto device =
        Create({"gpu:0", "gpu:1"}, {.backend = backend}).value();
    const Tensor x = Zeros(*device, {DType::kFloat32, {count}});
    std::string name;
    EXPECT_OK(device->Run([&](Replica& replica) {
      PARDEV_RETURN_IF_ERROR(replica.AllReduce(x, how).status());
      if (replica.rank() == 0) {
        name = std::string(replica.communicator().value()->last_algorithm());
      }
      return absl::OkStatus();
    }));
    return name;
  };
  EXPECT_EQ(algorithm(kCuda, 1, Reduction::kSum), "one_shot");
  EXPECT_EQ(algorithm(kCuda, 5000, Reduction::kSum), "two_shot");
  EXPECT_EQ(algorithm(kNccl, 1, Reduction::kSum), "nccl_native");
  EXPECT_EQ(algorithm(kNccl, 1, Reduction::kMax), "nccl_rank_order");
}

TEST_F(GpuDeviceTest, AbortedWorkIsReportedOnceAndTheDeviceGoesOn) {
  PARDEV_REQUIRE_GPUS(1);
  const auto device = Create({"gpu:0", "gpu:0"}).value();
  const Tensor x = PackValues(*device, {{1}, {2}});
  const auto sum = device->RunAndPack([&](Replica& r) {
    internal::cuda::Stream& stream = *internal::cuda::CurrentStream(0).value();
    const auto since = stream.Advance();
    Tensor result = r.AllReduce(x).value();
    if (r.rank() == 1) stream.Fail(absl::AbortedError("cut short"), since);
    return Tensors{result};
  });
  ExpectWorks(*device);
  const Tensors parts = device->Unpack(sum.value()[0]).value();
  for (const Tensor& part : parts) {
    EXPECT_ERROR(ToVector<int32_t>(part), kAborted, "cut short");
  }
  EXPECT_ERROR(device->AllReduce(sum.value()[0]), kAborted, "cut short");
  EXPECT_ERROR(device->Synchronize(), kAborted, "rank 1", "cut short");
  EXPECT_OK(device->Synchronize());
}

TEST_F(NcclDeviceTest, RecoveryFromAGpuThatHung) {
  const auto device = Create({"gpu:0", "gpu:1"}, {.backend = kNccl}).value();
  ExpectWorks(*device);
  const Tensor x = PackValues(*device, {{1}, {2}});
  gpu_double::Hang(1);
  const auto sum =
      device->AllReduce(x, Reduction::kSum, {.timeout = absl::Seconds(1)});
  ASSERT_OK(sum);
  EXPECT_ERROR(device->Synchronize(), kDeadlineExceeded);
  gpu_double::Resume(1);
  EXPECT_ERROR(ToVector<int32_t>(device->Unpack(*sum).value()[0]),
               kDeadlineExceeded);
  ExpectWorks(*device);
  EXPECT_OK(device->Synchronize());
}

}  // namespace
}  // namespace pardev::testing
