// What would hang real GPUs, or pass garbage off as a result, when NCCL's work
// meets other threads, streams and communicators.

#include <cuda_runtime_api.h>

#include <atomic>
#include <barrier>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/cuda_backend.h"
#include "collectives/cuda/replica_stream.h"
#include "collectives/local_group.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/work_tracker.h"
#include "collectives/remote_peers.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gpu/waiting.h"
#include "gtest/gtest.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/dlpack.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "tests/collectives/gpu_buffer.h"
#include "tests/gpu_double/control.h"
#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/nccl_control.h"
#include "tests/nccl/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

namespace cuda = internal::cuda;

using gpu_double::BeforeCall;
using gpu_double::CallCount;
using gpu_double::HangNccl;
using gpu_double::NcclStep;
using gpu_double::ResumeNccl;

// Time enough for what must not happen.
void Linger() { absl::SleepFor(absl::Milliseconds(200)); }

// Stands for a long kernel: holds `stream` while it lives.
class Stall {
 public:
  explicit Stall(cuda::Stream& stream) {
    gpu_double::Enqueue(stream.get(),
                        [end = end_.get_future().share()] { end.wait(); });
    stream.CountEntry();
  }

 private:
  std::promise<void> end_;
};

absl::Status Sum(Communicator& me, const GpuFloats& x) {
  return me.AllReduce(x.data(), x.data(), x.spec);
}

TEST(NcclHazardTest, CallsBehindAHungOneDoNotFillTheQueue) {
  for (const bool transfers : {false, true}) {
    HangNccl(NcclStep::kAllReduce);
    OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
      const GpuFloats x({1});
      std::atomic<int> calls = 0;
      const std::jthread canceller([&] {
        int before = 0;
        while (before == 0 || calls != before) {
          before = calls;
          Linger();
        }
        me.Abort();
      });
      absl::Status status = Sum(me, x);
      while (++calls < 1000 && status.ok()) {
        if (!transfers) {
          status = Sum(me, x);
        } else {
          status = me.rank() == 0 ? me.Send(x.data(), x.spec, 1)
                                  : me.Receive(x.data(), x.spec, 0);
        }
      }
      EXPECT_ERROR(status, kCancelled);
      EXPECT_ERROR(x.Read(), kCancelled);
    });
  }
}

TEST(NcclHazardTest, ASignalThatBlocksDoesNotBlockTheAbort) {
  OnNcclRanks(Way::kFactory, 1, [](Communicator& me) {
    const GpuFloats x({1});
    HangNccl(NcclStep::kLaunch);
    const std::jthread saboteur([] {
      WaitUntil([] { return CallCount("ncclAllReduce") == 1; });
      BeforeCall("cuStreamWriteValue64", [] {
        gpu_double::RaiseNcclError(0);
        WaitUntil([] { return CallCount("ncclCommAbort") > 0; });
      });
      ResumeNccl(NcclStep::kLaunch);
    });
    EXPECT_ERROR(Sum(me, x), kUnavailable);
  });
}

// The double objects if their kernels overlap on a GPU.
TEST(NcclHazardTest, SetsThatShareGpusLaunchInOrder) {
  gpu_double::Delay(1, std::chrono::microseconds(300));
  const auto work = [](Communicator& me) {
    const int peer = 1 - me.rank();
    const GpuFloats x({1});
    const GpuFloats y({0});
    for (int step = 0; step < 20; ++step) {
      ASSERT_OK(me.SendReceive(x.data(), x.spec, peer, y.data(), y.spec, peer));
      ASSERT_OK(me.AllReduce(y.data(), x.data(), x.spec));
    }
    EXPECT_EQ(x.Read().value(), Floats{1 << 20});
  };
  const std::jthread other([&] { OnNcclRanks(Way::kFactory, 2, work); });
  OnNcclRanks(Way::kFactory, 2, work);
}

TEST(NcclHazardTest, SetsOnOtherGpusDoNotWait) {
  const auto factory =
      internal::CreateNcclFactory({2, 3}, NcclArithmetic::kNative).value();
  const auto sum_on = [&](const internal::CommunicatorSet& comms) {
    OnGpus(2, [&](int rank) {
      this_threads_gpu = 2 + rank;
      ExpectSumWorks(*comms.communicators[rank]);
    });
  };
  const internal::CommunicatorSet comms = factory->MakeSet({"", ""}, kLong);
  sum_on(comms);
  HangNccl(NcclStep::kTransport);
  const std::jthread stuck(
      [] { OnNcclRanks(Way::kFactory, 2, ExpectSumWorks); });
  WaitUntil([] { return CallCount("ncclAllReduce") == 6; });
  sum_on(comms);
  ResumeNccl(NcclStep::kTransport);
}

TEST(NcclHazardTest, ACancellationSparesWorkBehindALongKernel) {
  std::barrier enqueued(2);
  OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x({1});
    std::optional<Stall> stall;
    if (me.rank() == 1) stall.emplace(MyStream());
    ASSERT_OK(Sum(me, x));
    enqueued.arrive_and_wait();
    me.Abort();
    absl::SleepFor(2 * cuda::kGrace);
    stall.reset();
    ASSERT_OK_AND_ASSIGN(const Floats sum, x.Read());
    EXPECT_EQ(sum, Floats{2});
  });
  EXPECT_EQ(CallCount("ncclCommAbort"), 0);
}

TEST(NcclHazardTest, OtherThreadsMayUseAStreamDuringALaunch) {
  OnNcclRanks(Way::kFactory, 1, [](Communicator& me) {
    const GpuFloats x({1});
    const GpuFloats earlier({5});
    std::optional<GpuFloats> freed(Floats{7});
    cuda::Stream& busy = MyStream();
    HangNccl(NcclStep::kLaunch);
    const std::jthread other([&] {
      WaitUntil([] { return CallCount("ncclAllReduce") == 1; });
      EXPECT_EQ(earlier.Read().value(), Floats{5});
      EXPECT_OK(busy.Synchronize());
      freed.reset();
      EXPECT_OK(cuda::Buffer::Allocate(MyStream(), 4));
      ResumeNccl(NcclStep::kLaunch);
    });
    EXPECT_OK(Sum(me, x));
  });
}

// In these two, one rank is late to launch, and the double objects if the other
// allocates meanwhile.
TEST(NcclHazardTest, AnAllocationWaitsForThePeersLaunches) {
  std::barrier ready(2, []() noexcept { BeforeCall("ncclAllReduce", Linger); });
  OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x({1});
    ready.arrive_and_wait();
    EXPECT_OK(Sum(me, x));
    EXPECT_OK(cuda::Buffer::Allocate(MyStream(), 37 << 20));
  });
}

TEST(NcclHazardTest, AConnectionOnFirstUseWaitsForThePeersLaunches) {
  std::barrier ready(2, []() noexcept { BeforeCall("ncclSend", Linger); });
  OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
    const GpuFloats x(Floats(128, 1));
    const GpuFloats part(Floats(64));
    // The same sends, without the all-gather.
    EXPECT_OK(me.ReduceScatter(x.data(), part.data(), x.spec, Reduction::kMax));
    ready.arrive_and_wait();
    EXPECT_OK(me.AllReduce(x.data(), x.data(), x.spec, Reduction::kMax));
  });
}

TEST(NcclHazardTest, AConnectionOnFirstUseWaitsForEarlierKernels) {
  HangNccl(NcclStep::kAllReduce);
  const std::jthread healer([] {
    WaitUntil([] { return CallCount("ncclAllReduce") == 4; });
    Linger();
    EXPECT_EQ(CallCount("ncclBroadcast"), 0);
    ResumeNccl(NcclStep::kAllReduce);
  });
  OnNcclRanks(Way::kFactory, 2, [](Communicator& me) {
    const GpuFloats x({1});
    EXPECT_OK(Sum(me, x));
    EXPECT_OK(me.Broadcast(x.data(), x.data(), x.spec, 0));
  });
}

// Rank 1's kernel may end before rank 2 has launched its own.
TEST(NcclHazardTest, ABroadcastFailsWithItsRootWhileAnotherRankIsLate) {
  std::atomic<bool> checked = false;
  const std::function<void()> hold_last = [&] {
    if (this_threads_gpu == 2) {
      WaitUntil([&] { return checked.load(); });
    } else if (!checked) {
      BeforeCall("cuStreamWriteValue64", hold_last);
    }
  };
  std::barrier ready(
      3, [&]() noexcept { BeforeCall("cuStreamWriteValue64", hold_last); });
  std::barrier launched(2);
  OnNcclRanks(Way::kFactory, 3, [&](Communicator& me) {
    const GpuFloats x({1});
    ASSERT_OK(me.Broadcast(x.data(), x.data(), x.spec, 0));
    const GpuFloats y({0});
    const cuda::Stream::Position before = MyStream().Advance();
    ready.arrive_and_wait();
    EXPECT_OK(me.Broadcast(x.data(), y.data(), x.spec, 0));
    if (me.rank() == 2) return;
    const cuda::Stream::Position written = MyStream().position();
    launched.arrive_and_wait();
    if (me.rank() == 0)
      MyStream().Fail(absl::AbortedError("cut short"), before);
    launched.arrive_and_wait();
    EXPECT_ERROR(MyStream().StatusAt(written), kAborted);
    if (me.rank() == 1) checked = true;
  });
}

TEST(NcclHazardTest, OurThreadsDoNotSpoilAUsersGraphCapture) {
  OnNcclRanks(Way::kFactory, 1, [](Communicator& me) {
    const GpuFloats x({1});
    HangNccl(NcclStep::kAllReduce);
    ASSERT_OK(Sum(me, x));
    const int queries = CallCount("cudaStreamQuery");
    ASSERT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal),
              cudaSuccess);
    WaitUntil([&] { return CallCount("cudaStreamQuery") > queries + 1; });
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(nullptr, &graph), cudaSuccess);
    ResumeNccl(NcclStep::kAllReduce);
  });
}

TEST(NcclHazardTest, NoCollectiveStartsWhileTheCacheIsFreed) {
  OnNcclRanks(Way::kFactory, 1, [](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x({1});
    ASSERT_OK(cuda::Buffer::Allocate(MyStream(), 1 << 20));
    HangNccl(NcclStep::kAllReduce);
    std::atomic<bool> freeing = false;
    BeforeCall("cudaFree", [&] {
      freeing = true;
      Linger();
    });
    std::jthread freer([] { EXPECT_OK(cuda::ReleaseCachedMemory(0, kLong)); });
    WaitUntil([&] { return freeing.load(); });
    EXPECT_OK(Sum(me, x));
    freer.join();
    ResumeNccl(NcclStep::kAllReduce);
  });
}

// Makes an abort of a group slow.
class SlowPeers final : public internal::RemotePeers {
  using Transfers = internal::Transfers;

  void OnAbort(const internal::LocalGroup&, const absl::Status&) override {
    Linger();
  }
  absl::Status Agree(internal::LocalGroup&, const internal::Call&,
                     const internal::CallContext&,
                     internal::Backend&) override {
    return {};
  }
  absl::StatusOr<std::vector<internal::CommunicatorSet>> Split(
      absl::Span<const std::vector<int>>, absl::Duration) override {
    return absl::UnimplementedError("");
  }
  absl::Status Post(Transfers) override { return {}; }
  bool WaitFor(const internal::PendingTransfer&, absl::Duration) override {
    return true;
  }
  absl::Status Finish(Transfers) override { return {}; }
  void DriveTransfers(const std::stop_token&) override {}
  bool is_waiting() const override { return false; }
  void Poll() override {}
  void set_timeout(absl::Duration) override {}
};

TEST(NcclHazardTest, AnExecutionWaitsForAFailureThatIsUnderWay) {
  std::jthread([] {
    using internal::nccl::Deadline;
    const auto group = std::make_shared<internal::LocalGroup>(
        std::vector<std::string>(1), internal::LocalGroup::Place{0, 2, false},
        std::make_unique<SlowPeers>());
    const auto tracker = std::make_shared<internal::nccl::WorkTracker>(
        std::vector<std::string>(1));
    tracker->Bind(group);
    cuda::Stream& stream = MyStream();
    const Stall stall(stream);
    ASSERT_OK(tracker->Open(0, stream, stream.Advance(),
                            Deadline::ForPeers(nullptr, kLong, "testing")));
    ASSERT_OK(tracker->Close(0, stream));
    // Fail aborts the group, and only then fails the stream.
    std::jthread failer(
        [&] { tracker->Fail(absl::UnavailableError("gone")).IgnoreError(); });
    WaitUntil([&] { return group->aborted(); });
    internal::ReplicaStream(0).BeginWork(kLong, {});
    failer.join();
    EXPECT_OK(stream.status());
  }).join();
}

// A lone rank's all-to-all is only a copy.
TEST(NcclHazardTest, WorkThatNeedsNoNcclDoesNotHoldUpTheNextExecution) {
  OnNcclRanks(Way::kFactory, 1, [](Communicator& me) {
    const GpuFloats x({1});
    const GpuFloats y({0});
    ASSERT_OK(me.AllToAll(x.data(), y.data(), x.spec));
    me.Abort();
    const absl::Time start = absl::Now();
    internal::ReplicaStream(0).BeginWork(kLong, {});
    EXPECT_LT(absl::Now() - start, kLong / 2);
    EXPECT_EQ(y.Read().value(), Floats{1});
  });
}

// A peer may launch its first kernel as soon as NCCL has connected.
TEST(NcclHazardTest, AConnectionMakesWhatItNeedsBeforeItConnects) {
  HangNccl(NcclStep::kConnect);
  std::jthread ranks(
      [] { OnNcclRanks(Way::kFromId, 2, [](Communicator&) {}); });
  WaitUntil([] { return CallCount("ncclCommInitRankConfig") == 2; });
  const int streams = CallCount("cudaStreamCreateWithFlags");
  const int allocations = CallCount("cudaMalloc");
  ResumeNccl(NcclStep::kConnect);
  ranks.join();
  EXPECT_EQ(CallCount("cudaStreamCreateWithFlags"), streams);
  EXPECT_EQ(CallCount("cudaMalloc"), allocations);
}

// Destroying a communicator frees memory.
TEST(NcclHazardTest, NoSetIsDestroyedWhileAnotherLaunches) {
  auto leaving = MakerFor(2);
  const auto staying = MakerFor(2);
  OnCommunicatorSet(*leaving, 2, kLong, ExpectSumWorks);
  OnCommunicatorSet(*staying, 2, kLong, ExpectSumWorks);
  const int sums = CallCount("ncclAllReduce");
  HangNccl(NcclStep::kLaunch);
  const std::jthread launcher(
      [&] { OnCommunicatorSet(*staying, 2, kLong, ExpectSumWorks); });
  WaitUntil([&] { return CallCount("ncclAllReduce") == sums + 2; });
  std::jthread destroyer([&] { leaving.reset(); });
  WaitUntil([] { return CallCount("ncclCommFinalize") == 4; });
  Linger();
  EXPECT_EQ(CallCount("ncclCommDestroy"), 0);
  ResumeNccl(NcclStep::kLaunch);
  destroyer.join();
  EXPECT_EQ(CallCount("ncclCommDestroy"), 4);
}

TEST(NcclHazardTest, EndedWorkFailsFromTheStepThatAnotherProcessAborted) {
  using internal::nccl::WorkTracker;
  using enum WorkTracker::Kind;
  const auto stream = cuda::Stream::Create(0).value();
  const auto add = [&](WorkTracker& tracker, WorkTracker::Kind kind) {
    const cuda::Stream::Position position = stream->Advance();
    EXPECT_OK(tracker.Open(
        0, *stream, position,
        internal::nccl::Deadline::ForPeers(nullptr, kLong, "testing"), kind));
    EXPECT_OK(tracker.Close(0, *stream));
    return position;
  };
  const auto ours = std::make_shared<WorkTracker>(std::vector<std::string>(1));
  const auto theirs =
      std::make_shared<WorkTracker>(std::vector<std::string>(1));
  const auto whole = add(*ours, kCollective);
  const auto confirmed = add(*ours, kTransfer);
  ours->Confirm();
  const auto suspect = add(*ours, kTransfer);
  const auto later = add(*ours, kCollective);
  add(*theirs, kCollective);
  ASSERT_OK(stream->Synchronize());
  EXPECT_EQ(ours->FirstUnfinished(), WorkTracker::kNoStep);

  const Stall stall(*stream);
  add(*theirs, kTransfer);
  theirs->Fail(absl::UnavailableError("gone")).IgnoreError();
  EXPECT_OK(stream->StatusAt(later));
  ours->FailFrom(theirs->FirstUnfinished(), absl::AbortedError("cut short"));
  EXPECT_OK(stream->StatusAt(whole));
  EXPECT_OK(stream->StatusAt(confirmed));
  EXPECT_ERROR(stream->StatusAt(suspect), kAborted, "cut short");
  EXPECT_ERROR(stream->StatusAt(later), kAborted, "cut short");
}

// What holds for both back ends of a parallel device on GPUs.
class GpuHazardTest : public ::testing::TestWithParam<BackendKind> {
 protected:
  static void OnRanks(int ranks, absl::FunctionRef<void(Communicator&)> body) {
    if (GetParam() == BackendKind::kNccl) {
      OnNcclRanks(Way::kFactory, ranks, body);
      return;
    }
    std::vector<int> gpus = {0, 1, 2};
    gpus.resize(ranks);
    ASSERT_OK(internal::ConnectGpus(gpus));
    const internal::CommunicatorSet comms = internal::CreateCudaCommunicatorSet(
        gpus, std::vector<std::string>(ranks), kLong,
        internal::Completion::kEnqueued);
    OnGpus(ranks, [&](int rank) { body(*comms.communicators[rank]); });
  }

  // Rank 0's input is the unfinished work of a stream that `call` knows nothing
  // of, and that then fails. So must the output of every rank from `first` on.
  static void ExpectGarbageIsNoticed(
      int ranks, int first,
      absl::FunctionRef<absl::Status(Communicator&, void*, const GpuFloats&)>
          call) {
    std::barrier together(ranks);
    OnRanks(ranks, [&](Communicator& me) {
      ExpectSumWorks(me);
      const GpuFloats input({1});
      const GpuFloats output({0});
      const auto foreign = cuda::Stream::Create(this_threads_gpu).value();
      const cuda::Stream::Position since = foreign->Advance();
      ASSERT_OK(input.memory().Write(*foreign));
      ASSERT_OK(call(me, input.data(), output));
      together.arrive_and_wait();
      if (me.rank() == 0) foreign->Fail(absl::AbortedError("cut short"), since);
      together.arrive_and_wait();
      if (me.rank() >= first) {
        EXPECT_ERROR(output.Read(), kAborted, "cut short");
      }
      ExpectSumWorks(me);
    });
  }
};

TEST_P(GpuHazardTest, GarbageFromAnotherDeviceSpoilsEveryRanksResult) {
  ExpectGarbageIsNoticed(
      3, 0, [](Communicator& me, void* input, const GpuFloats& output) {
        return me.AllReduce(input, output.data(), output.spec);
      });
  ExpectGarbageIsNoticed(
      2, 1, [](Communicator& me, void* input, const GpuFloats& output) {
        return me.rank() == 0 ? me.Send(input, output.spec, 1)
                              : me.Receive(output.data(), output.spec, 0);
      });
}

TEST_P(GpuHazardTest, ARankMayChangeItsStreamBetweenCalls) {
  gpu_double::Delay(0, std::chrono::microseconds(300));
  OnRanks(2, [](Communicator& me) {
    const GpuFloats x({1});
    for (int step = 0; step < 10; ++step) {
      ASSERT_OK(cuda::SwapCurrentStream(this_threads_gpu));
      ASSERT_OK(Sum(me, x));
    }
    EXPECT_EQ(x.Read().value(), Floats{1 << 10});
  });
}

// One reader is a peer's stream, which soon holds its half of the same call.
TEST_P(GpuHazardTest, AnOutputIsWrittenAfterItsReaders) {
  constexpr int kCount = 8192;  // Too many for one shot.
  std::barrier together(2);
  const GpuFloats* shared = nullptr;
  OnRanks(2, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x(Floats(kCount, 1));
    const GpuFloats copy((Floats(kCount)));
    const auto reader = cuda::Stream::Create(this_threads_gpu).value();
    std::optional<Stall> stall;
    if (me.rank() == 0) shared = &x;
    together.arrive_and_wait();
    if (me.rank() == 1) {
      stall.emplace(*reader);
      EXPECT_OK(shared->memory().Read(MyStream()));
      EXPECT_OK(shared->memory().Read(*reader));
      EXPECT_OK(copy.memory().Write(*reader));
      EXPECT_OK(cuda::Copy(*reader, copy.data(), shared->data(), 4 * kCount));
    }
    together.arrive_and_wait();
    EXPECT_OK(Sum(me, x));
    Linger();
    stall.reset();
    EXPECT_TRUE(x.Read().value() == Floats(kCount, 2));
    EXPECT_TRUE(copy.Read().value() == Floats(kCount, me.rank()));
  });
}

INSTANTIATE_TEST_SUITE_P(On, GpuHazardTest,
                         ::testing::Values(BackendKind::kCuda,
                                           BackendKind::kNccl),
                         [](const auto& info) {
                           return std::string(BackendName(info.param));
                         });

class NcclDeviceHazardTest : public ::testing::Test {
 protected:
  const std::unique_ptr<Context> context_ = Context::Create().value();
  const std::shared_ptr<ParallelDevice> device_ =
      context_->CreateParallelDevice("custom:0", {"gpu:0", "gpu:1"}).value();
  const Tensor x_ = MakeTensor<float>(*device_, {3}).value();
};

// The double objects to code that is loaded while a collective is pending.
TEST_F(NcclDeviceHazardTest, NoOpLoadsCodeDuringACollective) {
  HangNccl(NcclStep::kAllReduce);
  EXPECT_OK(device_->Run([&](Replica& replica) {
    PARDEV_ASSIGN_OR_RETURN(const Tensor sum, replica.AllReduce(x_));
    PARDEV_RETURN_IF_ERROR(ops::Tanh(replica, sum).status());
    PARDEV_ASSIGN_OR_RETURN(const Tensor matrix,
                            ops::Reshape(replica, sum, {1, 1}));
    return ops::MatMul(replica, matrix, matrix).status();
  }));
  ResumeNccl(NcclStep::kAllReduce);
  EXPECT_OK(device_->Synchronize());
}

// Nothing could tell the consumer later.
TEST_F(NcclDeviceHazardTest, TheResultOfAHungCallIsNotExported) {
  HangNccl(NcclStep::kAllReduce);
  ASSERT_OK_AND_ASSIGN(const Tensor sum, device_->AllReduce(x_));
  const std::jthread failer([] {
    Linger();
    gpu_double::RaiseNcclError(1);
  });
  const auto consumer = cuda::Stream::Create(0).value();
  EXPECT_ERROR(
      ToDLPack(device_->Unpack(sum).value()[0], {.stream = consumer->get()}),
      kUnavailable);
}

TEST_F(NcclDeviceHazardTest, TheExecutionAfterACancelledHangWorks) {
  HangNccl(NcclStep::kAllReduce);
  std::stop_source stop;
  std::barrier enqueued(2);
  const absl::Status cancelled = device_->Run(
      [&](Replica& replica) {
        EXPECT_OK(replica.AllReduce(x_));
        enqueued.arrive_and_wait();
        stop.request_stop();
        return absl::OkStatus();
      },
      {.stop_token = stop.get_token()});
  EXPECT_ERROR(cancelled, kCancelled);
  const std::jthread healer([] {
    WaitUntil([] { return CallCount("ncclCommAbort") == 4; });
    ResumeNccl(NcclStep::kAllReduce);
  });
  ASSERT_OK_AND_ASSIGN(const Tensor sum, device_->AllReduce(x_));
  ASSERT_OK_AND_ASSIGN(const Floats values,
                       ToVector<float>(device_->Unpack(sum).value()[0]));
  EXPECT_EQ(values, Floats{6});
}

}  // namespace
}  // namespace pardev::test
