// The NCCL back end when NCCL hangs or fails, and when ranks misbehave.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <barrier>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/nccl_factory.h"
#include "gmock/gmock.h"
#include "gpu/device.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/nccl_communicator.h"
#include "tests/collectives/gpu_buffer.h"
#include "tests/gpu_double/control.h"
#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/nccl_control.h"
#include "tests/nccl/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

using gpu_double::CallCount;
using gpu_double::HangNccl;
using gpu_double::NcclStep;
using gpu_double::ResumeNccl;

constexpr absl::Duration kShort = absl::Milliseconds(500);

// The all-reduces of two ranks that connect.
constexpr int kTrials = 2;

// Each rank has a parent and a child.
constexpr int kCommunicatorsPerRank = 2;

class NcclTest : public ::testing::Test {
  void TearDown() override {
    EXPECT_EQ(gpu_double::LiveNcclCommunicators(), 0);
  }
};

// What holds for both ways of making communicators.
class FailureTest : public NcclTest, public ::testing::WithParamInterface<Way> {
 protected:
  // Whatever happens, a new group must then work.
  static void OnRanks(absl::Duration timeout,
                      absl::FunctionRef<void(Communicator&)> body) {
    OnNcclRanks(GetParam(), 2, body, timeout);
    gpu_double::Reset();
    OnNcclRanks(GetParam(), 2, ExpectSumWorks);
  }
};

TEST_P(FailureTest, AMismatchNamesBothCallsAndKeepsTheInput) {
  OnRanks(kLong, [](Communicator& me) {
    const Floats values(2 + me.rank(), 7);
    const GpuFloats x(values);
    EXPECT_ERROR(me.AllReduce(x.data(), x.data(), x.spec), kInvalidArgument,
                 "rank 0", "float32[2]", "rank 1", "float32[3]");
    EXPECT_EQ(x.Read().value(), values);
    EXPECT_ERROR(me.Barrier(), kInvalidArgument, "float32[3]");
  });
}

TEST_P(FailureTest, TransfersThatDoNotMatch) {
  OnRanks(kLong, [](Communicator& me) {
    const GpuFloats x(Floats(2 + me.rank()));
    EXPECT_ERROR(me.rank() == 0 ? me.Send(x.data(), x.spec, 1)
                                : me.Receive(x.data(), x.spec, 0),
                 kInvalidArgument, "float32[2]", "float32[3]");
  });
  OnRanks(kLong, [](Communicator& me) {
    const GpuFloats x({1});
    EXPECT_ERROR(me.Send(x.data(), x.spec, 1 - me.rank()), kInvalidArgument,
                 "SendReceive");
  });
}

TEST_P(FailureTest, AHostPointerFailsEveryRank) {
  OnRanks(kLong, [](Communicator& me) {
    const GpuFloats x({1});
    float host = 1;
    EXPECT_ERROR(
        me.AllReduce(me.rank() == 1 ? &host : x.data(), x.data(), x.spec),
        kInvalidArgument, "rank 1", "not in the memory of gpu:1");
  });
}

TEST_P(FailureTest, AbortOnAnIdleRankReachesItsPeer) {
  std::barrier done(2);
  OnRanks(kLong, [&](Communicator& me) {
    if (me.rank() == 1) {
      me.Abort(absl::DataLossError("a bad batch"));
    } else {
      EXPECT_ERROR(AllReduce(me, {1}), kDataLoss, "a bad batch");
    }
    done.arrive_and_wait();
  });
}

TEST_P(FailureTest, AnAbsentRankTimesOut) {
  std::barrier done(2);
  OnRanks(kShort, [&](Communicator& me) {
    if (me.rank() == 0) {
      const GpuFloats x({1});
      EXPECT_ERROR(me.AllReduce(x.data(), x.data(), x.spec), kDeadlineExceeded,
                   "all_reduce", "500ms");
      EXPECT_EQ(x.Read().value(), Floats{1});
    }
    done.arrive_and_wait();
    EXPECT_FALSE(AllReduce(me, {1}).ok());
  });
}

TEST_P(FailureTest, AHungKernelTimesOutAndIsNeverRead) {
  HangNccl(NcclStep::kAllReduce);
  OnRanks(kShort, [](Communicator& me) {
    const GpuFloats x({1});
    const absl::Status status = me.AllReduce(x.data(), x.data(), x.spec);
    if (GetParam() == Way::kFactory) {
      EXPECT_OK(status);  // It is only enqueued.
      EXPECT_ERROR(x.Read(), kDeadlineExceeded, "all_reduce", "in NCCL");
    } else {
      // A rank may meet its peer's abort before its own deadline.
      EXPECT_FALSE(status.ok());
    }
    EXPECT_FALSE(me.status().ok());
  });
}

// Rank 0's kernel ends with garbage, and NCCL tells it nothing.
TEST_P(FailureTest, AnErrorOnOneRankSpoilsThePeersResult) {
  HangNccl(NcclStep::kAllReduce);
  const std::jthread failer([] {
    WaitUntil([] { return CallCount("ncclAllReduce") == kTrials + 2; });
    gpu_double::RaiseNcclError(1);
  });
  OnRanks(4 * kShort, [](Communicator& me) {
    const absl::StatusOr<Floats> sum = AllReduce(me, {1});
    EXPECT_FALSE(sum.ok());
    if (me.rank() == 1 || GetParam() == Way::kFactory) {
      EXPECT_ERROR(sum, kUnavailable, "rank 1", "remote process",
                   "Connection closed");
    }
  });
}

TEST_P(FailureTest, AnotherThreadCancelsHungWork) {
  for (const NcclStep step : {NcclStep::kAllReduce, NcclStep::kLaunch}) {
    gpu_double::Reset();
    std::barrier ready(2, [step]() noexcept { HangNccl(step); });
    OnRanks(absl::InfiniteDuration(), [&](Communicator& me) {
      ExpectSumWorks(me);
      ready.arrive_and_wait();
      const std::jthread canceller([&] {
        absl::SleepFor(absl::Milliseconds(100));
        me.Abort();
      });
      const absl::StatusOr<Floats> sum = AllReduce(me, {1});
      EXPECT_FALSE(sum.ok());
      EXPECT_ERROR(me.status(), kCancelled);
    });
  }
}

TEST_P(FailureTest, ACallThatNcclRefusesFailsEveryRank) {
  gpu_double::FailCall("ncclAllReduce", ncclInternalError,
                       /*skip=*/kTrials + 1);
  OnRanks(kShort, [](Communicator& me) {
    EXPECT_FALSE(AllReduce(me, {1}).ok());
    EXPECT_FALSE(me.status().ok());
  });
}

TEST_P(FailureTest, AUserMayDecideWhetherCommunicatorsBlock) {
  for (const bool blocking : {true, false}) {
    gpu_double::ForceBlockingNccl(blocking);
    OnRanks(kLong, ExpectSumWorks);
  }
}

// As when another thread is in cudaFree, which waits for the hung kernel.
TEST_P(FailureTest, AnAbortNeedsNoLockOfCudas) {
  HangNccl(NcclStep::kAllReduce);
  const std::jthread locker([] {
    WaitUntil([] { return CallCount("ncclAllReduce") == kTrials + 2; });
    absl::SleepFor(kShort / 5);
    gpu_double::HoldCudaLock();
  });
  OnRanks(kShort,
          [](Communicator& me) { EXPECT_FALSE(AllReduce(me, {1}).ok()); });
}

TEST_P(FailureTest, AConnectionOnFirstUseKeepsTheDeadline) {
  std::barrier ready(2, []() noexcept { HangNccl(NcclStep::kTransport); });
  OnRanks(kShort, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x({1});
    ready.arrive_and_wait();
    EXPECT_FALSE(me.Broadcast(x.data(), x.data(), x.spec, 0).ok());
    EXPECT_FALSE(me.status().ok());
  });
}

TEST_P(FailureTest, AHungFinalizeEndsInAnAbort) {
  HangNccl(NcclStep::kFinalize);
  OnNcclRanks(GetParam(), 2, ExpectSumWorks, 4 * kShort);
  EXPECT_EQ(CallCount("ncclCommAbort"), 2 * kCommunicatorsPerRank);
}

TEST_P(FailureTest, ACleanEndAbortsNothing) {
  OnNcclRanks(GetParam(), 2, ExpectSumWorks);
  EXPECT_EQ(CallCount("ncclCommAbort"), 0);
  EXPECT_EQ(CallCount("ncclCommDestroy"), 2 * kCommunicatorsPerRank);
}

INSTANTIATE_TEST_SUITE_P(Nccl, FailureTest,
                         ::testing::Values(Way::kFactory, Way::kFromId),
                         WayName);

TEST_F(NcclTest, AFailureBeforeDataMovesKeepsTheCommunicators) {
  const auto factory = MakerFor(2);
  gpu_double::Delay(0, std::chrono::milliseconds(20));
  OnCommunicatorSet(*factory, 2, kLong, [&](Communicator& me) {
    const GpuFloats x({me.rank() + 1.0F});
    ASSERT_OK(me.AllReduce(x.data(), x.data(), x.spec));
    EXPECT_ERROR(me.Broadcast(x.data(), x.data(), x.spec, me.rank()),
                 kInvalidArgument, "root");
    EXPECT_EQ(x.Read().value(), Floats{3});
  });
  OnCommunicatorSet(*factory, 2, kLong, ExpectSumWorks);
  EXPECT_EQ(CallCount("ncclCommInitRankConfig"), 2);
  EXPECT_EQ(CallCount("ncclCommAbort"), 0);
}

TEST_F(NcclTest, ScratchThatDoesNotFitKeepsTheCommunicators) {
  const auto factory = MakerFor(2);
  std::barrier ready(2, []() noexcept { gpu_double::SetMemorySize(0); });
  OnCommunicatorSet(*factory, 2, kLong, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x(Floats(300000, 1));
    const GpuFloats takes_any_cached_block(Floats(300000));
    ready.arrive_and_wait();
    EXPECT_ERROR(me.AllReduce(x.data(), x.data(), x.spec, Reduction::kMax),
                 kResourceExhausted);
  });
  gpu_double::SetMemorySize(1 << 30);
  OnCommunicatorSet(*factory, 2, kLong, ExpectSumWorks);
  EXPECT_EQ(CallCount("ncclCommInitRankConfig"), 2);
}

TEST_F(NcclTest, ARebuildTakesAFreshId) {
  const auto factory = MakerFor(2);
  gpu_double::FailCall("ncclCommInitRankConfig", ncclSystemError, /*skip=*/1);
  OnCommunicatorSet(*factory, 2, kLong, [](Communicator& me) {
    const GpuFloats x({1});
    EXPECT_ERROR(me.AllReduce(x.data(), x.data(), x.spec), kUnavailable,
                 "connecting");
    EXPECT_EQ(x.Read().value(), Floats{1});
  });
  OnCommunicatorSet(*factory, 2, kLong, ExpectSumWorks);
  EXPECT_EQ(CallCount("ncclGetUniqueId"), 2);
}

TEST_F(NcclTest, ACallThatGivesUpLeavesNcclConnecting) {
  const auto factory = MakerFor(2);
  HangNccl(NcclStep::kConnect);
  OnCommunicatorSet(*factory, 2, kShort, [](Communicator& me) {
    EXPECT_ERROR(AllReduce(me, {1}), kDeadlineExceeded, "connecting");
  });
  OnCommunicatorSet(*factory, 2, absl::InfiniteDuration(),
                    [](Communicator& me) {
                      if (me.rank() == 0) {
                        EXPECT_ERROR(AllReduce(me, {1}), kCancelled);
                      } else {
                        absl::SleepFor(absl::Milliseconds(50));
                        me.Abort();
                      }
                    });
  ResumeNccl(NcclStep::kConnect);
  OnCommunicatorSet(*factory, 2, kLong, ExpectSumWorks);
  EXPECT_EQ(CallCount("ncclGetUniqueId"), 1);
}

TEST_F(NcclTest, SlowTransportsDoNotCostTheCommunicators) {
  const auto factory = MakerFor(2);
  HangNccl(NcclStep::kTransport);
  OnCommunicatorSet(*factory, 2, kShort, [](Communicator& me) {
    EXPECT_ERROR(AllReduce(me, {1}), kDeadlineExceeded, "connecting");
  });
  ResumeNccl(NcclStep::kTransport);
  OnCommunicatorSet(*factory, 2, kLong, ExpectSumWorks);
  EXPECT_EQ(CallCount("ncclGetUniqueId"), 1);
}

TEST_F(NcclTest, AReadThatTimesOutAbortsTheWork) {
  HangNccl(NcclStep::kAllReduce);
  OnNcclRanks(
      Way::kFactory, 2,
      [](Communicator& me) {
        const GpuFloats x({1});
        ASSERT_OK(me.AllReduce(x.data(), x.data(), x.spec));
        EXPECT_ERROR(x.Read(me.rank() == 0 ? kShort : absl::InfiniteDuration()),
                     kDeadlineExceeded, "gpu:0");
      },
      absl::InfiniteDuration());
}

TEST_F(NcclTest, TeardownOutlastsHungWorkAndAHungAbort) {
  HangNccl(NcclStep::kAllReduce);
  HangNccl(NcclStep::kAbort);
  OnNcclRanks(
      Way::kFactory, 1,
      [](Communicator& me) {
        const GpuFloats x({1});
        EXPECT_OK(me.AllReduce(x.data(), x.data(), x.spec));
      },
      kShort);
  EXPECT_EQ(gpu_double::LiveNcclCommunicators(), kCommunicatorsPerRank);
  ResumeNccl(NcclStep::kAbort);
  WaitUntil([] { return gpu_double::LiveNcclCommunicators() == 0; });
}

// An abort frees memory, which would wait for the new communicator's kernels.
TEST_F(NcclTest, NoCommunicatorConnectsDuringAnAbort) {
  const auto factory = MakerFor(2);
  HangNccl(NcclStep::kAllReduce);
  HangNccl(NcclStep::kAbort);
  OnCommunicatorSet(*factory, 2, kShort, [](Communicator& me) {
    EXPECT_ERROR(AllReduce(me, {1}), kDeadlineExceeded);
  });
  ResumeNccl(NcclStep::kAllReduce);
  const std::jthread next(
      [] { OnNcclRanks(Way::kFactory, 2, ExpectSumWorks); });
  WaitUntil([] { return CallCount("ncclGetUniqueId") == 2; });
  absl::SleepFor(kShort / 2);
  EXPECT_EQ(CallCount("ncclCommInitRankConfig"), 2);
  ResumeNccl(NcclStep::kAbort);
}

// No signal comes after a fault, and nobody here waits for the stream.
TEST_F(NcclTest, AFaultOfTheGpuFailsTheGroup) {
  OnNcclRanks(
      Way::kFactory, 2,
      [](Communicator& me) {
        const GpuFloats x({1});
        ExpectSumWorks(me);
        if (me.rank() == 1) {
          gpu_double::Hang(1);
          gpu_double::FailNextKernel(1);
        }
        EXPECT_OK(me.AllReduce(x.data(), x.data(), x.spec, Reduction::kMean));
        gpu_double::Resume(me.rank());
        WaitUntil([&] { return !me.status().ok(); });
        EXPECT_ERROR(me.status(), kInternal, "rank 1", "illegal memory access");
      },
      absl::InfiniteDuration());
}

TEST_F(NcclTest, ARankThatIsDestroyedFailsItsPeer) {
  OnNcclRanks(Way::kFromId, 2, [](Communicator& me) {
    if (me.rank() == 1) return;
    EXPECT_ERROR(me.Barrier(), kFailedPrecondition, "rank 1", "destroyed");
  });
}

TEST_F(NcclTest, TheGravestLeaveMessageIsReported) {
  OnNcclRanks(Way::kFromId, 4, [](Communicator& me) {
    if (me.rank() == 1) me.Abort();
    if (me.rank() == 2) me.Abort(absl::DataLossError("a bad batch"));
    if (me.rank() != 3) return;
    EXPECT_ERROR(me.Barrier(), kDataLoss, "rank 2", "a bad batch");
  });
}

TEST_F(NcclTest, RanksMakeNoContextOnOtherGpus) {
  const NcclId id = CreateNcclId().value();
  std::barrier done(2);  // So that no destructor sends the leave message.
  OnGpus(2, [&](int rank) {
    const auto me = CreateNcclCommunicator(id, rank, 2, rank + 1).value();
    if (rank == 0) me->Abort();
    EXPECT_ERROR(me->Barrier(), kCancelled);
    done.arrive_and_wait();
  });
  EXPECT_FALSE(gpu_double::HasContext(0));
}

TEST_F(NcclTest, RanksMustAgreeOnTheArithmetic) {
  const NcclId id = CreateNcclId().value();
  OnGpus(2, [&](int rank) {
    const auto me =
        CreateNcclCommunicator(id, rank, 2, rank, {.deterministic = rank == 0});
    EXPECT_ERROR(AllReduce(*me.value(), {1}), kInvalidArgument,
                 "deterministic");
  });
}

TEST_F(NcclTest, CreationFailsClearly) {
  const NcclId id = CreateNcclId().value();
  EXPECT_ERROR(CreateNcclCommunicator(id, 2, 2, 0), kInvalidArgument, "rank 2");
  EXPECT_ERROR(CreateNcclCommunicator(id, 0, 0, 0), kInvalidArgument, "limit");
  EXPECT_ERROR(CreateNcclCommunicator({}, 0, 1, 0), kInvalidArgument, "blank");
  EXPECT_ERROR(CreateNcclCommunicator(id, 0, 1, 9), kNotFound, "gpu:9");
  EXPECT_ERROR(
      CreateNcclCommunicator(
          id, 0, 1, 0, {.deterministic = true, .native_reductions = true}),
      kInvalidArgument, "only one");
  EXPECT_ERROR(CreateNcclCommunicator(id, 0, 2, 0,
                                      {.communicator = {.timeout = kShort}}),
               kDeadlineExceeded, "connecting");
}

TEST_F(NcclTest, ARepeatedGpuIsRefused) {
  EXPECT_ERROR(
      internal::CreateNcclFactory({1, 0, 1}, NcclArithmetic::kWithinRules),
      kInvalidArgument, "gpu:1");
  const NcclId id = CreateNcclId().value();
  OnGpus(2, [&](int rank) {
    EXPECT_ERROR(CreateNcclCommunicator(id, rank, 2, 0), kFailedPrecondition,
                 "connecting", "invalid usage", "Duplicate GPU");
  });
}

TEST_F(NcclTest, AnOldVersionIsRefused) {
  using internal::nccl::OpenLibrary;
  gpu_double::SetNcclVersion(NCCL_VERSION(2, 17, 1));
  EXPECT_ERROR(OpenLibrary(), kFailedPrecondition, "2.17.1", "2.18");
  gpu_double::SetNcclVersion(NCCL_VERSION(2, 7, 8));
  EXPECT_ERROR(OpenLibrary(), kFailedPrecondition, "2.7.8");
  gpu_double::SetNcclVersion(NCCL_VERSION(2, 18, 0));
  EXPECT_OK(OpenLibrary());
}

TEST_F(NcclTest, ASettingThatDefeatsTheAbortIsRefused) {
  constexpr char kVariable[] = "NCCL_COMM_SPLIT_SHARE_RESOURCES";
  setenv(kVariable, "0", /*replace=*/1);
  EXPECT_ERROR(internal::nccl::OpenLibrary(), kFailedPrecondition, kVariable);
  unsetenv(kVariable);
}

TEST_F(NcclTest, AMissingLibraryIsOneClearLine) {
  constexpr char kVariable[] = "PARDEV_NCCL_LIBRARY";
  const std::string original = std::getenv(kVariable);
  setenv(kVariable, "/no/such/libnccl.so.2", /*replace=*/1);
  EXPECT_ERROR(internal::nccl::OpenLibrary(), kFailedPrecondition, "/no/such",
               kVariable);
  setenv(kVariable, "libm.so.6", /*replace=*/1);
  EXPECT_ERROR(internal::nccl::OpenLibrary(), kFailedPrecondition,
               "ncclGetVersion");
  setenv(kVariable, original.c_str(), /*replace=*/1);
}

// The other tests rely on the double to object.
TEST_F(NcclTest, TheDoubleIsStrict) {
  const auto expect_violation = [](const char* phrase) {
    EXPECT_THAT(gpu_double::TakeViolations(),
                ::testing::ElementsAre(::testing::HasSubstr(phrase)));
  };
  const GpuFloats x({1});
  ASSERT_OK(internal::cuda::MakeCurrent(0));
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  ncclResult_t state = ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  const auto all_reduce = [&] {
    return ncclAllReduce(x.data(), x.data(), 1, ncclFloat, ncclSum, comm,
                         MyStream().get());
  };
  all_reduce();
  expect_violation("in progress");

  ncclCommGetAsyncError(comm, &state);
  EXPECT_EQ(all_reduce(), ncclInProgress);
  HangNccl(NcclStep::kAllReduce);
  ncclCommGetAsyncError(comm, &state);
  gpu_double::CheckMaySynchronize("cudaFree");
  expect_violation("collective is pending");

  ncclCommAbort(comm);
  EXPECT_NE(x.Read().value(), Floats{1});
  all_reduce();
  expect_violation("after ncclCommAbort");

  ncclGetUniqueId(&id);
  config.blocking = 1;
  ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  HangNccl(NcclStep::kLaunch);
  const int before = CallCount("ncclAllReduce");
  std::jthread inside(all_reduce);
  WaitUntil([&] { return CallCount("ncclAllReduce") > before; });
  absl::SleepFor(kShort / 2);
  ncclCommAbort(comm);
  expect_violation("another thread was inside");
  ResumeNccl(NcclStep::kLaunch);
  inside.join();
  ncclCommAbort(comm);
}

}  // namespace
}  // namespace pardev::test
