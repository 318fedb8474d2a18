// The failure suite across processes, and what only processes can suffer.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <memory>
#include <random>
#include <sstream>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/distributed/launch_environment.h"
#include "parallel_device/local_op.h"
#include "pardev/collectives/process_group.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"
#include "tests/processes/world.h"

namespace pardev::testing {

std::vector<Layout> Layouts() {
  return {
      {"Processes",
       {"cpu:0", "cpu:1", "cpu:2", "cpu:3"},
       BackendKind::kSharedMemory,
       [](int size) { return FirstProcesses(size).value_or(ProcessGroup()); },
       ForcedBackend()}};
}

namespace {

// Process 0 has ranks 0 and 1, and every other process has one rank.
class SpanningTest : public ParallelDeviceTest {
 protected:
  void TearDown() override {
    if (device_ != nullptr) ExpectWorks(*device_);
  }

  static int Index() { return World().index(); }
  static int Last() { return World().size() - 1; }
  static std::string Place(int process) {
    return absl::StrCat("process ", process, " on ",
                        internal::distributed::HostName());
  }
  static std::string Label(int rank) {
    return absl::StrCat("rank ", rank, " (CPU:", rank == 1 ? 1 : 0, " in ",
                        Place(std::max(rank - 1, 0)), ")");
  }

  std::shared_ptr<ParallelDevice> device_ =
      MakeDevice(Index() == 0 ? 2 : 1, Spanning());
  const int size_ = World().size() + 1;
  const CallOptions impatient_ = {.timeout = absl::Seconds(1)};
};

absl::Status Barrier(Replica& replica) { return replica.Barrier(); }

TEST_F(SpanningTest, RanksAreGlobalAndComponentsLocal) {
  EXPECT_EQ(device_->backend(), HostBackendKind());
  EXPECT_ERROR(ParallelDevice::Create({device_}), kInvalidArgument, "spans");
  EXPECT_EQ(device_->global_size(), size_);
  EXPECT_EQ(device_->first_rank(), Index() == 0 ? 0 : Index() + 1);
  const Tensor ids = device_->DeviceIds().value();
  EXPECT_EQ(ValuesOf(ids),
            (Index() == 0 ? Values{{0}, {1}} : Values{{Index() + 1}}));
  EXPECT_OK(device_->Run([&](Replica& replica) {
    EXPECT_EQ(replica.rank(), device_->first_rank() + replica.local_rank());
    EXPECT_EQ(replica.size(), size_);
    return absl::OkStatus();
  }));

  // Rank r has r + 1 copies of r.
  Values ragged(size_);
  std::vector<int32_t> joined;
  for (int rank = 0; rank < size_; ++rank) {
    ragged[rank].assign(rank + 1, rank);
    joined.insert(joined.end(), rank + 1, rank);
  }
  const Tensor x = PackValues(*device_, ragged);
  EXPECT_EQ(ValuesOf(device_->AllGather(x)), Values(device_->size(), joined));
  ragged[1] = ragged.back();
  EXPECT_EQ(ValuesOf(device_->SendReceive(x, size_ - 1, 1)),
            ValuesOf(PackValues(*device_, ragged)));
  if (Index() == 0) {
    EXPECT_OK(device_->Synchronize());
  }
}

TEST_F(SpanningTest, OneProcessesBadOptionsFailEveryCreate) {
  EXPECT_ERROR(ParallelDevice::Create(
                   {Cpu(0)}, Spanning({.max_pending = Index() == 1 ? 0 : 1})),
               kInvalidArgument, Place(1), "max_pending");
  EXPECT_ERROR(ParallelDevice::Create(
                   {Cpu(0)}, Spanning({.deterministic = Index() == 1})),
               kInvalidArgument, Place(1), "deterministic");
  EXPECT_ERROR(ParallelDevice::Create(
                   {Cpu(0)},
                   Spanning({.timeout = absl::Minutes(Index() == 1 ? -1 : 1)})),
               kInvalidArgument, Place(1), "timeout");
  ParallelDeviceOptions odd = Spanning();
  if (Index() == 1) odd.backend = BackendKind::kCuda;
  EXPECT_ERROR(ParallelDevice::Create({Cpu(0)}, odd), kInvalidArgument,
               Place(1));
  ExpectWorks(*MakeDevice(1, Spanning()));
  const std::string trace = Index() == 1 ? "/nonexistent/trace.json" : "";
  EXPECT_ERROR(
      ParallelDevice::Create({Cpu(0)}, Spanning({.trace_file = trace})),
      kNotFound, Place(1), "/nonexistent");
  const std::string component = Index() == 1 ? "absent:0" : "cpu:0";
  EXPECT_ERROR(
      context_->CreateParallelDevice("parallel:0", {component}, Spanning()),
      kNotFound, Place(1));
}

TEST_F(SpanningTest, ALateProcessIsNamedAndCreateCanBeRetried) {
  const auto create = [&](absl::Duration timeout) {
    return ParallelDevice::Create({Cpu(0)}, Spanning({.timeout = timeout}));
  };
  if (Index() == Last()) ValueOf(0, 0);
  // Calls pair up by their order, so the late one fails too.
  EXPECT_ERROR(create(absl::Seconds(1)), kDeadlineExceeded, Place(Last()),
               "1s");
  if (Index() != Last()) {
    // Meanwhile those that came can do without it.
    if (Last() > 1) {
      ExpectWorks(*MakeDevice(1, {.backend = ForcedBackend(),
                                  .processes = *FirstProcesses(Last())}));
    }
    ValueOf(0, 0);
  }
  ASSERT_OK_AND_ASSIGN(const auto device, create(absl::Minutes(1)));
  ExpectWorks(*device);
}

TEST_F(SpanningTest, WithoutSharedMemoryItIsMpiOrAnError) {
  const NoSharedMemory limit;
  ParallelDeviceOptions options = {.processes = World()};
  if (World().mpi_communicator()) {
    EXPECT_EQ(MakeDevice(1, options)->backend(), BackendKind::kMpi);
    options.backend = BackendKind::kSharedMemory;
  }
  EXPECT_ERROR(ParallelDevice::Create({Cpu(0)}, options), kResourceExhausted,
               "ulimit -f");
}

TEST_F(SpanningTest, EachRanksErrorReachesEveryProcessWithItsHost) {
  for (int culprit = 0; culprit < size_; ++culprit) {
    // The others are in a collective, at work, or have returned.
    for (const auto others : {Barrier, AwaitStop, DoNothing}) {
      EXPECT_ERROR(device_->Run([&](Replica& replica) {
        PARDEV_RETURN_IF_ERROR(replica.Barrier());
        return replica.rank() == culprit ? absl::DataLossError("the cause")
                                         : others(replica);
      }),
                   kDataLoss, "Run on " + Label(culprit) + ": the cause");
      ExpectWorks(*device_);
    }
  }
}

TEST_F(SpanningTest, ACollectiveBeforeAnErrorSucceedsEverywhere) {
  for (int i = 0; i < 30; ++i) {
    EXPECT_ERROR(device_->Run([&](Replica& replica) {
      const Tensor x = Zeros(replica.device(), {DType::kFloat32, {i * 1000}});
      EXPECT_OK(replica.AllReduce(x));
      return replica.rank() == i % size_ ? absl::DataLossError("later")
                                         : replica.Barrier();
    }),
                 kDataLoss, "later");
  }
}

TEST_F(SpanningTest, AFailedExecutionIsNotPairedWithTheNext) {
  const Tensor x = device_->DeviceIds().value();
  Execution first = device_->StartRun([&](Replica& replica) {
    return replica.rank() == 2 ? absl::OkStatus()
                               : replica.AllReduce(x).status();
  });
  Execution second = device_->StartExecute({"CollectiveReduce"}, {x});
  EXPECT_ERROR(first.Join(), kFailedPrecondition,
               Label(2) + " returned without");
  EXPECT_EQ(ValuesOf(second.Join().value()[0]),
            Values(device_->size(), {size_ * (size_ - 1) / 2}));

  // This one never starts in process 1.
  EXPECT_ERROR(device_->AllReduce(Index() == 1 ? nullptr : x), kInvalidArgument,
               "null");
  EXPECT_ERROR(Index() == 1 ? device_->Execute({"Neg"}, {x}).status()
                            : device_->Barrier(),
               kInvalidArgument, "disagree on the execution", "Neg", "Barrier");
}

TEST_F(SpanningTest, ResultsThatDoNotFitInOneProcessFailAll) {
  const auto but_for_rank_1 = [&](int count, DType dtype) {
    return device_->RunAndPack([=](Replica& replica) {
      const bool odd = replica.rank() == 1;
      return Tensors(odd ? count : 1,
                     Zeros(replica.device(), {odd ? dtype : DType::kInt32}));
    });
  };
  EXPECT_ERROR(but_for_rank_1(2, DType::kInt32), kInternal,
               "different numbers of tensors");
  EXPECT_ERROR(but_for_rank_1(1, DType::kInt64), kInternal, "same dtype");
  EXPECT_OK(but_for_rank_1(1, DType::kInt32));
}

TEST_F(SpanningTest, ALocalOpThatFailsLeavesTheOthersAlone) {
  if (Index() != 0) return;
  Op op = {"NoSuchOp"};
  internal::MakeLocal(op);
  EXPECT_FALSE(device_->Execute(op, {}).ok());
  EXPECT_ERROR(device_->Execute(op, {nullptr}), kInvalidArgument, "null");
  EXPECT_ERROR(device_->Execute(op, {}, {.timeout = -absl::Seconds(1)}),
               kInvalidArgument, "positive");
}

TEST_F(SpanningTest, ANullInputToAContextsOpFailsEveryProcess) {
  ASSERT_OK(context_->RegisterDevice("parallel:0", device_));
  const Tensor x = Index() == 1 ? nullptr : device_->DeviceIds().value();
  EXPECT_ERROR(context_->Execute({"CollectiveReduce"}, {x}, "parallel:0"),
               kInvalidArgument, "null");
}

TEST_F(SpanningTest, ALateRankIsNamed) {
  for (const int late : {1, size_ - 1}) {
    const absl::Time start = absl::Now();
    EXPECT_ERROR(device_->Run(
                     [&](Replica& replica) {
                       return replica.rank() == late ? AwaitStop(replica)
                                                     : replica.Barrier();
                     },
                     impatient_),
                 kDeadlineExceeded, "waiting for " + Label(late));
    EXPECT_GT(absl::Now() - start, absl::Milliseconds(500));
    EXPECT_LT(absl::Now() - start, absl::Seconds(5));
    ExpectWorks(*device_);
  }
}

TEST_F(SpanningTest, ATimeoutSaysWhatTheLateRankLastEntered) {
  const auto stuck = [](Replica& replica) {
    PARDEV_RETURN_IF_ERROR(replica.Barrier());
    return replica.rank() == 2 ? AwaitStop(replica) : replica.Barrier();
  };
  const CallOptions options = {.timeout = Index() == 0 ? absl::Seconds(1)
                                                       : absl::Minutes(1)};
  EXPECT_ERROR(device_->Run(stuck, options), kDeadlineExceeded,
               "rank 2 last entered barrier");
}

TEST_F(SpanningTest, WorkThatMakesProgressMayOutlastTheTimeout) {
  const auto slow = [](Replica& replica) {
    for (int step = 0; step < 30; ++step) {
      if (replica.rank() == 2) absl::SleepFor(absl::Milliseconds(50));
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
    }
    return absl::OkStatus();
  };
  Execution first = device_->StartRun(slow, impatient_);
  EXPECT_OK(device_->Barrier(impatient_));
  EXPECT_OK(first.Join());
}

TEST_F(SpanningTest, EachProcessWritesItsOwnTrace) {
  const std::string stem =
      absl::StrCat(::testing::TempDir(), "pardev_trace_", ValueOf(0, getpid()));
  ASSERT_OK(MakeDevice(1, Spanning({.trace_file = stem + ".json"}))->Barrier());
  const std::string file = absl::StrCat(
      stem, Index() == 0 ? "" : absl::StrCat(".", Index()), ".json");
  std::stringstream text;
  text << std::ifstream(file).rdbuf();
  std::remove(file.c_str());
  EXPECT_THAT(text.str(),
              ::testing::HasSubstr(absl::StrCat("rank ", Index(), " (CPU:0 in ",
                                                Place(Index()))));
}

TEST_F(SpanningTest, ATransferTimesOut) {
  const auto unanswered = [](Replica& replica) {
    if (replica.rank() == 0) return replica.Receive({}, 2).status();
    return AwaitStop(replica);
  };
  const CallOptions options = {.timeout = Index() == 0 ? absl::Seconds(1)
                                                       : absl::Minutes(1)};
  EXPECT_ERROR(device_->Run(unanswered, options), kDeadlineExceeded, Label(2));
}

TEST_F(SpanningTest, AProcessThatComesTooLateLearnsWhy) {
  if (Index() == Last()) ValueOf(0, 0);
  Execution first = device_->StartRun(Barrier, impatient_);
  // Its time runs only once the first has given way.
  Execution queued = device_->StartRun(Barrier, impatient_);
  EXPECT_ERROR(first.Join(), kDeadlineExceeded, "waiting for " + Place(Last()),
               "no answer");
  if (Index() != Last()) ValueOf(0, 0);
  EXPECT_OK(queued.Join());
}

// The process spends nearly all of its time moving data, so it is stopped
// inside a collective that the others must give up.
TEST_F(SpanningTest, AProcessThatIsStoppedIsNamedAndCanCarryOn) {
  const pid_t victim = ValueOf(Last(), getpid());
  const Tensor ones =
      PackValues(*device_, Values(size_, std::vector<int32_t>(1 << 20, 1)));
  // The first such call allocates and connects, which may take long.
  ASSERT_OK(device_->AllReduce(ones));
  std::jthread stopper;
  const auto reduce_for_ever = [&](Replica& replica) {
    PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
    std::vector<float> data(1 << 20);
    for (int step = 0;; ++step) {
      PARDEV_RETURN_IF_ERROR(peers->AllReduce(data.data(), data.data(),
                                              {DType::kFloat32, {1 << 20}}));
      if (step != 0 || Index() != Last()) continue;
      stopper = std::jthread([] {
        absl::SleepFor(absl::Milliseconds(20));
        kill(getpid(), SIGSTOP);
      });
    }
  };
  const absl::Status status = device_->Run(reduce_for_ever, impatient_);
  EXPECT_ERROR(status, kDeadlineExceeded, Place(Last()));
  stopper = {};
  const std::jthread waker([&](const std::stop_token& stop) {
    while (Index() == 0 && !stop.stop_requested()) {
      kill(victim, SIGCONT);
      absl::SleepFor(absl::Milliseconds(100));
    }
  });

  EXPECT_TRUE(ValuesOf(device_->AllReduce(ones)) ==
              Values(device_->size(), std::vector<int32_t>(1 << 20, size_)));
}

TEST_F(SpanningTest, ACancellationReachesEveryProcess) {
  const std::stop_source source;
  const auto stuck = [&](Replica& replica) {
    if (replica.rank() != 2) return replica.Barrier();
    absl::SleepFor(absl::Milliseconds(50));
    source.request_stop();
    return absl::OkStatus();
  };
  EXPECT_ERROR(device_->Run(stuck, {.stop_token = source.get_token()}),
               kCancelled, "cancelled in " + Place(1));
}

TEST_F(SpanningTest, ACancellationNeedsNoAnswer) {
  if (Index() != 0) ValueOf(0, 0);
  Execution execution = device_->StartRun(Barrier);
  if (Index() == 0) {
    EXPECT_FALSE(execution.WaitFor(absl::Milliseconds(50)));
    execution.Cancel();
    EXPECT_TRUE(execution.WaitFor(absl::Seconds(5)));
  }
  EXPECT_ERROR(execution.Join(), kCancelled);
  if (Index() == 0) ValueOf(0, 0);
}

// Wherever a cancellation strikes, all processes come to one decision.
TEST_F(SpanningTest, ARacingCancellationFailsAllProcessesOrNone) {
  for (int i = 0; i < 60; ++i) {
    int passed = 0;
    Execution execution = device_->StartRun([&](Replica& replica) {
      for (int call = 0; call < 3; ++call) {
        PARDEV_RETURN_IF_ERROR(replica.Barrier());
        if (replica.local_rank() == 0) ++passed;
      }
      return absl::OkStatus();
    });
    if (Index() == i % World().size()) {
      absl::SleepFor(absl::Microseconds(i * 30));
      execution.Cancel();
    }
    const int outcome = execution.Join().ok() ? -1 : passed;
    EXPECT_EQ(ValueOf(0, outcome), outcome);
  }
}

TEST_F(SpanningTest, AProcessThatDropsItsDeviceFailsTheOthers) {
  if (Index() != Last()) {
    EXPECT_ERROR(device_->Barrier(), kFailedPrecondition, Place(Last()),
                 "destroyed");
  }
  device_ = nullptr;
}

TEST_F(SpanningTest, AnAbortOfPlainCommunicatorsReachesEveryProcess) {
  ASSERT_OK_AND_ASSIGN(
      const auto ends,
      CreateCommunicators(World(), 1, {.backend = ForcedBackend()}));
  ASSERT_OK(ends[0]->Barrier());
  if (Index() == 1) ends[0]->Abort(absl::DataLossError("enough"));
  EXPECT_ERROR(ends[0]->Barrier(), kDataLoss, "enough");
}

// Sums of such floats differ with the order of their terms.
TEST_F(SpanningTest, TheBitsAreThoseOfAsManyThreads) {
  const auto results_on = [](ParallelDevice& device) {
    std::vector<std::string> results(device.global_size());
    EXPECT_OK(device.Run([&](Replica& replica) {
      std::mt19937 random(replica.rank());
      std::vector<float> period(1009);
      for (float& value : period)
        value = std::normal_distribution<float>()(random);
      std::vector<float> values;
      while (values.size() < 270000)
        values.insert(values.end(), period.begin(), period.end());
      for (const int count : {5, 767, 768, 769, (1 << 18) - 1, (1 << 18) + 9}) {
        const Tensor x = MakeTensor<float>(replica.device(),
                                           std::vector(values.begin(),
                                                       values.begin() + count))
                             .value();
        for (const auto& y :
             {replica.AllReduce(x), replica.Reduce(x, Reduction::kMean, 3),
              replica.ReduceScatter(x, Reduction::kMean)}) {
          results[replica.rank()].append(
              static_cast<const char*>(y.value()->data()),
              *(*y)->spec()->ByteSize());
        }
      }
      return absl::OkStatus();
    }));
    return results;
  };
  // Shared memory keeps the order without being asked.
  const auto device =
      MakeDevice(ShardOf(4, Index(), World().size()).size,
                 Spanning({.deterministic = ForcedBackend().has_value()}));
  const std::vector<std::string> spread = results_on(*device);
  const std::vector<std::string> threads = results_on(*MakeDevice(4));
  for (int i = 0; i < device->size(); ++i) {
    const int rank = device->first_rank() + i;
    EXPECT_TRUE(spread[rank] == threads[rank]) << "rank " << rank;
  }
}

TEST_F(SpanningTest, WaitingTakesLittleOfACpu) {
  const auto cpu_time = [] {
    rusage usage = {};
    getrusage(RUSAGE_SELF, &usage);
    return absl::DurationFromTimeval(usage.ru_utime) +
           absl::DurationFromTimeval(usage.ru_stime);
  };
  const absl::Duration before = cpu_time();
  if (Index() == Last()) absl::SleepFor(absl::Seconds(1));
  EXPECT_OK(device_->Barrier());
  EXPECT_LT(cpu_time() - before, absl::Milliseconds(200));
}

}  // namespace
}  // namespace pardev::testing
