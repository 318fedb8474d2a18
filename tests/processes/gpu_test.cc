// GPUs in two processes: a real transport, and the double of CUDA and NCCL. The
// failure suite runs here too.

#include <nccl.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "pardev/collectives/process_group.h"
#include "tests/gpu_double/control.h"
#include "tests/gpu_double/nccl_control.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"
#include "tests/processes/world.h"

namespace pardev::testing {

// A process that has no rank in a device makes one of its own.
std::vector<Layout> Layouts() {
  return {
      {"Nccl",
       {"gpu:0", "gpu:1", "gpu:2", "gpu:3"},
       BackendKind::kNccl,
       [](int size) { return FirstProcesses(size).value_or(ProcessGroup()); },
       BackendKind::kNccl}};
}

namespace {

class SharedDouble : public ::testing::Environment {
  void SetUp() override {
    std::filesystem::create_directory(folder_);
    gpu_double::ShareNcclThrough(folder_);
    // No option makes NCCL's ranks vote through MPI, as they do between hosts.
    if (ForcedBackend()) no_shared_memory_.emplace();
  }
  void TearDown() override {
    ValueOf(0, 0);
    std::filesystem::remove_all(folder_);
    EXPECT_THAT(gpu_double::TakeViolations(), ::testing::IsEmpty());
  }

  const std::string folder_ =
      absl::StrCat(::testing::TempDir(), "pardev_nccl_", getpid());
  std::optional<NoSharedMemory> no_shared_memory_;
};

[[maybe_unused]] const auto* const kEnvironment =
    ::testing::AddGlobalTestEnvironment(new SharedDouble);

class SpanningGpusTest : public ParallelDeviceTest {
 protected:
  ~SpanningGpusTest() override { gpu_double::Reset(); }

  static bool IsFirst() { return World().index() == 0; }

  absl::StatusOr<std::shared_ptr<ParallelDevice>> Create(
      const std::vector<std::string>& in_first,
      const std::vector<std::string>& in_second,
      ParallelDeviceOptions options = {}) {
    std::vector<std::shared_ptr<Device>> components;
    for (const std::string& name : IsFirst() ? in_first : in_second) {
      components.push_back(context_->FindDevice(name).value());
    }
    options.processes = World();
    return ParallelDevice::Create(components, options);
  }

  std::shared_ptr<ParallelDevice> ThreeGpus(
      const ParallelDeviceOptions& options = {}) {
    return Create({"gpu:0", "gpu:1"}, {"gpu:2"}, options).value();
  }

  static void ExpectValues(const absl::StatusOr<Tensor>& tensor,
                           const Values& all) {
    ASSERT_OK(tensor);
    EXPECT_EQ(ValuesOf(tensor), IsFirst() ? Values(all.begin(), all.end() - 1)
                                          : Values{all.back()});
  }

  static void ExpectEveryCollective(ParallelDevice& device) {
    const Tensor x =
        PackValues(device, {{1, 2, 3}, {10, 20, 30}, {100, 200, 301}});
    // First, so that a transfer needs nothing of a rank that takes no part.
    ExpectValues(device.SendReceive(x, 2, 0),
                 {{100, 200, 301}, {10, 20, 30}, {100, 200, 301}});
    ExpectValues(device.AllReduce(x), Values(3, {111, 222, 334}));
    ExpectValues(device.AllReduce(x, Reduction::kMean),
                 Values(3, {37, 74, 111}));
    ExpectValues(device.Reduce(x, Reduction::kSum, 2),
                 {{1, 2, 3}, {10, 20, 30}, {111, 222, 334}});
    ExpectValues(device.Broadcast(x, 1), Values(3, {10, 20, 30}));
    ExpectValues(device.AllGather(PackValues(device, {{1}, {}, {2, 3}})),
                 Values(3, {1, 2, 3}));
    ExpectValues(device.ReduceScatter(x), {{111}, {222}, {334}});
    ExpectValues(device.AllToAll(x),
                 {{1, 10, 100}, {2, 20, 200}, {3, 30, 301}});
    ExpectValues(device.Gather(PackValues(device, {{1}, {}, {2, 3}}), 1),
                 {{1}, {1, 2, 3}, {2, 3}});
    ExpectValues(device.Scatter(x, 2), {{100}, {200}, {301}});
    const auto ring = [&](Replica& replica) -> absl::StatusOr<Tensors> {
      const int rank = replica.rank();
      PARDEV_ASSIGN_OR_RETURN(
          Tensor passed,
          replica.SendReceive(x, (rank + 1) % 3, (rank + 2) % 3));
      return Tensors{passed};
    };
    ExpectValues(device.RunAndPack(ring).value()[0],
                 {{100, 200, 301}, {1, 2, 3}, {10, 20, 30}});
    EXPECT_OK(device.Synchronize());
  }

  static int Connections() {
    return gpu_double::CallCount("ncclCommInitRankConfig");
  }
};

TEST_F(SpanningGpusTest, NcclMovesTheDataOfDistinctGpus) {
  const auto device = ThreeGpus();
  EXPECT_EQ(device->backend(), BackendKind::kNccl);
  const int before = Connections();
  ExpectEveryCollective(*device);
  EXPECT_EQ(Connections() - before, device->size());
}

TEST_F(SpanningGpusTest, TheHostMovesTheDataOfASharedGpuOrBesideACpu) {
  for (const char* last : {"gpu:1", "cpu:0"}) {
    const auto device = Create({"gpu:0", "gpu:1"}, {last}).value();
    EXPECT_EQ(device->backend(), HostBackendKind());
    ExpectEveryCollective(*device);
    EXPECT_ERROR(
        Create({"gpu:0", "gpu:1"}, {last}, {.backend = BackendKind::kNccl}),
        kInvalidArgument, "nccl", "process 1", "GPU");
  }
}

TEST_F(SpanningGpusTest, ADeterministicSumGoesInRankOrder) {
  const auto device = ThreeGpus({.deterministic = true});
  const Tensor x = device->ScalarsFromSequence<float>({1e8, -1e8, 1}).value();
  EXPECT_EQ(ToVector<float>(device->AllReduce(x).value()).value(),
            std::vector<float>{1});
}

TEST_F(SpanningGpusTest, AMismatchKeepsTheCommunicators) {
  const auto device = ThreeGpus();
  ExpectWorks(*device);
  const int before = Connections();
  EXPECT_ERROR(device->AllReduce(PackValues(*device, {{1}, {2}, {3, 4}})),
               kInvalidArgument, "shape");
  ExpectWorks(*device);
  EXPECT_EQ(Connections(), before);
}

TEST_F(SpanningGpusTest, AnErrorOfNcclInOneProcessMakesAllConnectAgain) {
  const auto device = ThreeGpus();
  ExpectWorks(*device);
  const int before = Connections();
  if (!IsFirst()) gpu_double::FailCall("ncclAllReduce", ncclSystemError);
  EXPECT_THAT(
      std::string(
          device->AllReduce(device->DeviceIds().value()).status().message()),
      ::testing::HasSubstr("rank 2 (GPU:2 in process 1"));
  ExpectWorks(*device);
  EXPECT_EQ(Connections() - before, device->size());
}

TEST_F(SpanningGpusTest, WorkThatHangsInOneProcessFailsTheExecutionInAll) {
  const auto device = ThreeGpus();
  ExpectWorks(*device);
  if (!IsFirst()) gpu_double::HangNccl(gpu_double::NcclStep::kAllReduce);
  EXPECT_ERROR(device->AllReduce(device->DeviceIds().value(), Reduction::kSum,
                                 {.timeout = absl::Seconds(1)}),
               kDeadlineExceeded);
  gpu_double::ResumeNccl(gpu_double::NcclStep::kAllReduce);
  ExpectWorks(*device);
}

TEST_F(SpanningGpusTest, AProcessesOwnErrorOutranksNcclsLossOfIt) {
  const auto device = ThreeGpus();
  const Tensor x = PackValues(*device, {{1}, {2}, {3}});
  ExpectWorks(*device);
  gpu_double::HangNccl(gpu_double::NcclStep::kAllReduce);
  const absl::Status status = device->Run([&](Replica& replica) {
    PARDEV_RETURN_IF_ERROR(replica.AllReduce(x).status());
    PARDEV_RETURN_IF_ERROR(replica.Barrier());
    if (replica.rank() == 0) gpu_double::RaiseNcclError(0);
    if (IsFirst()) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(50));
    return absl::DataLossError("the real cause");
  });
  EXPECT_ERROR(status, kDataLoss, "the real cause");
  gpu_double::ResumeNccl(gpu_double::NcclStep::kAllReduce);
  ExpectWorks(*device);
}

// The second process aborts a kernel that has yet to start. When it does start,
// the first one's kernels take its garbage, and end as if all were well.
TEST_F(SpanningGpusTest, GarbageFromAnAbortInAnotherProcessIsNoticed) {
  const auto device = ThreeGpus();
  const Tensor x = PackValues(*device, {{1}, {2}, {3}});
  ExpectWorks(*device);
  const int aborts = gpu_double::CallCount("ncclCommAbort");
  Tensor earlier;
  Tensor garbage;
  const absl::Status status = device->Run([&](Replica& replica) {
    PARDEV_ASSIGN_OR_RETURN(const Tensor first, replica.AllReduce(x));
    EXPECT_EQ(ToVector<int32_t>(first).value(), std::vector<int32_t>{6});
    if (replica.rank() == 2) gpu_double::Hang(2);
    PARDEV_ASSIGN_OR_RETURN(const Tensor second, replica.AllReduce(x));
    if (replica.rank() == 0) {
      earlier = first;
      garbage = second;
    }
    PARDEV_RETURN_IF_ERROR(replica.Barrier());
    if (replica.rank() == 2) gpu_double::RaiseNcclError(2);
    return absl::OkStatus();
  });
  EXPECT_ERROR(status, kUnavailable);
  if (IsFirst()) {
    for (const auto& gpu : device->components()) EXPECT_OK(gpu->Synchronize());
  } else {
    WaitUntil([&] { return gpu_double::CallCount("ncclCommAbort") > aborts; });
    gpu_double::Resume(2);
  }
  EXPECT_OK(device->Barrier());
  if (IsFirst()) {
    EXPECT_ERROR(ToVector<int32_t>(garbage), kUnavailable, "aborted");
    EXPECT_EQ(ToVector<int32_t>(earlier).value(), std::vector<int32_t>{6});
  }
  ExpectWorks(*device);
}

TEST_F(SpanningGpusTest, AnIdThatCannotBeMadeFailsOneExecution) {
  const auto device = ThreeGpus();
  if (IsFirst()) gpu_double::FailCall("ncclGetUniqueId", ncclSystemError);
  EXPECT_THAT(std::string(device->Barrier().message()),
              ::testing::HasSubstr("making an id"));
  ExpectWorks(*device);
}

}  // namespace
}  // namespace pardev::testing
