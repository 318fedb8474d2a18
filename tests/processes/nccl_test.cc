// The parallel device's NCCL back end, with one rank in each process. All use
// gpu:0, and pose as separate hosts through scripts/bundle/as_host, so that one
// real GPU is enough.

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/nccl/channel.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/op_builder.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/work_tracker.h"
#include "gtest/gtest.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/gpu_buffer.h"
#include "tests/gpu_double/control.h"
#include "tests/nccl/fixture.h"
#include "tests/processes/world.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

namespace nccl = internal::nccl;

using testing::ValueOf;
using testing::World;

std::shared_ptr<ParallelDevice> OneGpuEach(Context& context,
                                           ParallelDeviceOptions options = {}) {
  options.processes = World();
  options.backend = BackendKind::kNccl;
  return ParallelDevice::Create({context.FindDevice("gpu:0").value()}, options)
      .value();
}

class NcclHosts : public Backend {
 public:
  bool CanRun(int ranks, size_t bytes) const override {
    return ranks == World().size() && bytes == 0;
  }

  absl::Status RunRanks(
      int /*ranks*/,
      absl::FunctionRef<void(Communicator&)> body) const override {
    // Small, so that the larger counts go in pieces.
    const size_t usual = nccl::piece_bytes.exchange(64 << 10);
    const auto context = Context::Create().value();
    absl::Status status = OneGpuEach(*context, {.deterministic = true})
                              ->Run([&](Replica& replica) {
                                body(*replica.communicator().value());
                                return absl::OkStatus();
                              });
    nccl::piece_bytes = usual;
    return status;
  }

  std::unique_ptr<Buffer> Allocate(size_t size) const override {
    return std::make_unique<GpuBuffer>(size);
  }
};

INSTANTIATE_TEST_SUITE_P(
    NcclHosts, SweepTest,
    ::testing::Combine(::testing::Values(FactoryOf<NcclHosts>()),
                       ::testing::Values(2)));
INSTANTIATE_TEST_SUITE_P(NcclHosts, ValueTest,
                         ::testing::Values(FactoryOf<NcclHosts>()));

// Whatever a test does, the same device must then work.
class NcclHostsTest : public ::testing::Test {
 protected:
  static constexpr absl::Duration kBrief = absl::Seconds(1);

  void SetUp() override { ExpectWorks(); }
  void TearDown() override {
    ValueOf(0, 0);
    ExpectWorks();
  }

  static bool IsLast() { return World().index() == World().size() - 1; }

  Tensor Ones(size_t count) {
    return MakeTensor<float>(*device_, Floats(count, 1)).value();
  }

  absl::StatusOr<Floats> Read(const Tensor& tensor) {
    return ToVector<float>(device_->Unpack(tensor).value()[0]);
  }

  void ExpectWorks() {
    ASSERT_OK_AND_ASSIGN(const Tensor sum, device_->AllReduce(Ones(1)));
    EXPECT_EQ(Read(sum).value(), Floats(1, World().size()));
  }

  // The last process's stream stalls, so the others' kernels wait in NCCL. Its
  // sum is never read as a result.
  absl::Status StrandKernels(const CallOptions& options,
                             absl::FunctionRef<void()> after_launch) {
    static std::atomic<bool> stalled;
    stalled = IsLast();
    const Tensor x = Ones(1);
    Tensor sum;
    absl::Status status = device_->Run(
        [&](Replica& replica) {
          const auto stall = [](void* /*unused*/) {
            while (stalled) absl::SleepFor(absl::Milliseconds(1));
          };
          cudaLaunchHostFunc(MyStream().get(), stall, nullptr);
          PARDEV_ASSIGN_OR_RETURN(sum, replica.AllReduce(x));
          after_launch();
          return absl::OkStatus();
        },
        options);
    EXPECT_NE(sum, nullptr);
    if (!IsLast() && sum != nullptr) {
      EXPECT_FALSE(ToVector<float>(sum).ok());
    }
    if (!killed_) ValueOf(0, 0);
    stalled = false;
    return status;
  }

  const std::unique_ptr<Context> context_ = Context::Create().value();
  std::shared_ptr<ParallelDevice> device_ = OneGpuEach(*context_);
  bool killed_ = false;
};

TEST_F(NcclHostsTest, NcclReducesWhereItKeepsTheRules) {
  const Tensor x = Ones(3000001);
  const auto size = static_cast<float>(World().size());
  EXPECT_TRUE(Read(device_->AllReduce(x).value()).value() ==
              Floats(3000001, size));
  EXPECT_TRUE(Read(device_->AllReduce(x, Reduction::kMean).value()).value() ==
              Floats(3000001, 1));
  EXPECT_EQ(
      Read(device_->ReduceScatter(Ones(World().size() + 1)).value()).value(),
      Floats(World().index() == 0 ? 2 : 1, size));
}

TEST_F(NcclHostsTest, AMismatchNamesBothCalls) {
  EXPECT_ERROR(device_->AllReduce(Ones(IsLast() ? 3 : 2)), kInvalidArgument,
               "float32[2]", "float32[3]");
}

TEST_F(NcclHostsTest, ALateRankIsNamed) {
  const absl::Status status = device_->Run(
      [&](Replica& replica) {
        if (IsLast()) absl::SleepFor(2 * kBrief);
        return replica.Barrier();
      },
      {.timeout = kBrief});
  EXPECT_ERROR(status, kDeadlineExceeded,
               "rank " + std::to_string(World().size() - 1));
}

TEST_F(NcclHostsTest, AKernelThatHangsTimesOut) {
  EXPECT_ERROR(StrandKernels({.timeout = kBrief}, [] {}), kDeadlineExceeded);
}

TEST_F(NcclHostsTest, AKernelThatHangsCanBeCancelled) {
  std::stop_source stop;
  const auto cancel = [&] {
    if (World().index() != 0) return;
    absl::SleepFor(kBrief / 4);
    stop.request_stop();
  };
  EXPECT_ERROR(StrandKernels({.stop_token = stop.get_token()}, cancel),
               kCancelled);
}

// A thread is then inside NCCL's blocking communicator, which only an abort of
// its parent can end.
TEST_F(NcclHostsTest, APeerThatNeverConnectsTimesOut) {
  auto id = std::bit_cast<std::array<int, sizeof(NcclId) / sizeof(int)>>(
      World().index() == 0 ? CreateNcclId().value() : NcclId());
  for (int& word : id) word = ValueOf(0, word);
  ASSERT_OK_AND_ASSIGN(
      std::unique_ptr<nccl::Channel> channel,
      nccl::Channel::Create({.library = &*nccl::LoadLibrary(),
                             .id = std::bit_cast<ncclUniqueId>(id),
                             .rank = World().index(),
                             .size = World().size(),
                             .gpu = 0,
                             .tracker = std::make_shared<nccl::WorkTracker>(
                                 std::vector<std::string>(1)),
                             .local_rank = 0,
                             .timeout = kLong}));
  if (World().index() == 0) {
    const GpuFloats x({1});
    const auto deadline = nccl::Deadline::ForPeers(nullptr, kBrief, "sending");
    const absl::Time start = absl::Now();
    EXPECT_ERROR(channel->Run(x.data(), nullptr, deadline,
                              [&] {
                                return channel->connection().Enqueue(
                                    {nccl::Send(x.data(), 4, 1)},
                                    channel->stream(), deadline);
                              }),
                 kDeadlineExceeded, "sending");
    channel.reset();
    // After ten seconds, a stuck thread would have been left behind.
    EXPECT_LT(absl::Now() - start, absl::Seconds(10));
  }
  ValueOf(0, 0);
}

// It ends the job, so it runs alone, with EXPECT_KILL set.
TEST_F(NcclHostsTest, DISABLED_AKilledPeerIsNamed) {
  killed_ = true;
  const absl::Status status = StrandKernels({}, [] {
    absl::SleepFor(kBrief / 4);
    if (IsLast()) std::raise(SIGKILL);
  });
  EXPECT_ERROR(status, kUnavailable,
               "process " + std::to_string(World().size() - 1));
  device_ = nullptr;
  EXPECT_EQ(GpuFloats({7}).Read().value(), Floats{7});
  EXPECT_EQ(gpu_double::TakeViolations(), std::vector<std::string>());
  std::fflush(stdout);
  std::_Exit(HasFailure() ? 1 : 0);
}

}  // namespace
}  // namespace pardev::test
