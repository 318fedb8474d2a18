// Timeouts, cancellation, pending executions and shared devices.

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"

namespace pardev::testing {
namespace {

using WaitingTest = FailureTest;

constexpr absl::Duration kShort = absl::Milliseconds(100);
// For a timeout within which the replicas must have started.
constexpr absl::Duration kAmple = absl::Seconds(1);

TEST_P(WaitingTest, PeersLeaveWhileALateRankStillSleeps) {
  for (const int calls_before : {0, 2}) {
    const auto device = MakeDevice(3, {.timeout = absl::Seconds(1)});
    std::atomic<int> left = 0;
    const absl::Status status = device->Run([&](Replica& replica) {
      for (int i = 0; i < calls_before; ++i) EXPECT_OK(replica.Barrier());
      if (replica.rank() == 1) WaitUntil([&] { return left == 2; });
      const Tensor x = Zeros(replica.device(), {});
      const absl::Time start = absl::Now();
      absl::Status result = replica.AllReduce(x).status();
      EXPECT_ERROR(result, kDeadlineExceeded);
      if (replica.rank() != 1) {
        EXPECT_GT(absl::Now() - start, absl::Milliseconds(500));
        EXPECT_LT(absl::Now() - start, absl::Seconds(2));
      }
      ++left;
      return result;
    });
    EXPECT_ERROR(status, kDeadlineExceeded, Named("rank 1 ($1)"),
                 "rank 0 last entered all_reduce",
                 calls_before == 0 ? "rank 1 has entered no call"
                                   : "rank 1 last entered barrier (its call 2)",
                 "rank 2 last entered all_reduce");
    ExpectWorks(*device);
  }
}

TEST_P(WaitingTest, ATransferTimesOut) {
  const auto device = MakeDevice(2);
  EXPECT_ERROR(device->Run(
                   [](Replica& replica) {
                     return replica.rank() == 0
                                ? replica.Receive({}, 1).status()
                                : AwaitStop(replica);
                   },
                   {.timeout = kAmple}),
               kDeadlineExceeded, Named("rank 1 ($1)"));
  ExpectWorks(*device);
}

TEST_P(WaitingTest, WorkWithoutCollectivesTimesOutEvenOnTheCallersThread) {
  const auto device = MakeDevice(2, {.timeout = absl::InfiniteDuration()});
  EXPECT_ERROR(device->Run(AwaitStop, {.timeout = kAmple}), kDeadlineExceeded,
               Named("waiting for rank 0 ($0), rank 1 ($1)"));
  EXPECT_ERROR(device->StartRun(AwaitStop, {.timeout = kShort}).Join(),
               kDeadlineExceeded, "100ms");
  EXPECT_ERROR(device->Run(DoNothing, {.timeout = -kShort}), kInvalidArgument,
               "positive");
  ExpectWorks(*device);
}

TEST_P(WaitingTest, WorkThatMakesProgressMayOutlastTheTimeout) {
  const auto device =
      MakeDevice(2, {.timeout = absl::Seconds(1), .max_pending = 2});
  Execution long_loop = device->StartRun([](Replica& replica) {
    for (int step = 0; step < 100; ++step) {
      absl::SleepFor(absl::Milliseconds(20));
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
    }
    return absl::OkStatus();
  });
  Execution queued = device->StartRun(DoNothing);
  EXPECT_OK(device->Barrier());  // Waits for room first.
  EXPECT_OK(queued.Join());
  EXPECT_OK(long_loop.Join());
}

TEST_P(WaitingTest, ACallBehindAStuckOneKeepsItsOwnTimeout) {
  const auto device = MakeDevice(2);
  Execution stuck = device->StartRun([](Replica& replica) {
    return replica.rank() == 1 ? AwaitStop(replica) : absl::OkStatus();
  });
  EXPECT_ERROR(device->Barrier({.timeout = kShort}), kDeadlineExceeded,
               Named("rank 1 ($1) to finish earlier work"));
  EXPECT_FALSE(stuck.WaitFor(absl::ZeroDuration()));
}

TEST_P(WaitingTest, ALongQueueBehindAStuckExecutionTimesOutTogether) {
  const auto device = MakeDevice(1, {.max_pending = 1024});
  Execution stuck = device->StartRun(AwaitStop);
  std::vector<Execution> queued;
  queued.reserve(1000);
  for (int i = 0; i < 1000; ++i) {
    queued.push_back(
        device->StartRun(DoNothing, {.timeout = absl::Seconds(1)}));
  }
  // One by one, they would take a minute.
  ASSERT_TRUE(queued.back().WaitFor(absl::Seconds(20)));
  for (Execution& execution : queued) {
    EXPECT_ERROR(execution.Join(), kDeadlineExceeded);
  }
}

TEST_P(WaitingTest, AStopCallbackCannotLaunchOnItsDevice) {
  const auto device = MakeDevice(1);
  std::atomic<bool> registered = false;
  std::atomic<bool> called = false;
  Execution execution = device->StartRun([&](Replica& replica) {
    const std::stop_callback on_stop(replica.stop_token(), [&] {
      EXPECT_ERROR(device->Barrier(), kFailedPrecondition, "its own work");
      called = true;
    });
    registered = true;
    WaitUntil([&] { return called.load(); });
    return absl::OkStatus();
  });
  WaitUntil([&] { return registered.load(); });
  execution.Cancel();
  EXPECT_ERROR(execution.Join(), kCancelled);
}

TEST_P(WaitingTest, SynchronizeWaitsForNestedDevices) {
  const auto inner = MakeDevice(1);
  const auto outer = ParallelDevice::Create({inner, Component(1)}).value();
  Execution slow = inner->StartRun([](Replica&) {
    absl::SleepFor(kShort);
    return absl::OkStatus();
  });
  ASSERT_OK(outer->Synchronize());
  EXPECT_TRUE(slow.WaitFor(absl::ZeroDuration()));
}

TEST_P(WaitingTest, AnotherThreadCancelsTwoStuckDevices) {
  const std::shared_ptr<ParallelDevice> devices[] = {MakeDevice(2),
                                                     MakeDevice(2)};
  std::atomic<int> started = 0;
  std::vector<std::jthread> callers;
  for (const auto& device : devices) {
    callers.emplace_back([&] {
      EXPECT_ERROR(device->Run(StuckInCollective(started)), kCancelled);
      ExpectWorks(*device);
    });
  }
  WaitUntil([&] { return started == 4; });
  for (const auto& device : devices) device->CancelAll();
}

TEST_P(WaitingTest, AStopTokenOrACancellerEndsAWait) {
  const auto device = MakeDevice(2);
  std::atomic<int> started = 0;
  const std::stop_source source;
  std::jthread stopper([&] {
    WaitUntil([&] { return started == 2; });
    source.request_stop();
  });
  const CallOptions options = {.stop_token = source.get_token()};
  EXPECT_ERROR(device->Run(StuckInCollective(started), options), kCancelled);
  EXPECT_ERROR(device->Run(StuckInCollective(started), options), kCancelled);
  EXPECT_EQ(started, 2) << "a call that was cancelled beforehand ran";

  Execution execution = device->StartRun(StuckInCollective(started));
  const std::function<void()> cancel = execution.Canceller();
  stopper = std::jthread([&] {
    WaitUntil([&] { return started == 4; });
    cancel();
  });
  EXPECT_ERROR(execution.Join(), kCancelled);
  cancel();
  stopper.join();
  ExpectWorks(*device);
}

TEST_P(WaitingTest, CancellingOneExecutionSparesTheOthers) {
  const auto device = MakeDevice(2);
  const Tensor x = PackValues(*device, {{1}, {2}});
  std::atomic<int> started = 0;
  Execution running = device->StartRun(StuckInCollective(started));
  Execution before = device->StartExecute({"CollectiveReduce"}, {x});
  Execution queued = device->StartRun(StuckInCollective(started));
  Execution after = device->StartExecute({"CollectiveReduce"}, {x});
  WaitUntil([&] { return started == 2; });
  queued.Cancel();
  EXPECT_ERROR(queued.Join(), kCancelled);
  running.Cancel();
  EXPECT_ERROR(running.Join(), kCancelled);
  EXPECT_EQ(ValuesOf(after.Join().value()[0]), Values(2, {3}));
  before.Cancel();  // Too late to matter.
  EXPECT_EQ(ValuesOf(before.Join().value()[0]), Values(2, {3}));
  EXPECT_ERROR(before.Join(), kFailedPrecondition, "joined already");
  EXPECT_EQ(started, 2);
}

TEST_P(WaitingTest, AnOpRunsWithoutAJoinAfterManyThatWereJoinedAtOnce) {
  const auto device = MakeDevice(2);
  const Tensor x = PackValues(*device, {{1}, {2}});
  const auto start = [&] { return device->StartExecute({"Add"}, {x, x}); };
  for (int i = 0; i < 200; ++i) ASSERT_OK(start().Join());
  Execution unjoined = start();
  EXPECT_TRUE(unjoined.WaitFor(absl::Minutes(1)));
  EXPECT_EQ(ValuesOf(unjoined.Join().value()[0]), (Values{{2}, {4}}));
}

TEST_P(WaitingTest, AForgottenJoinCancels) {
  const auto device = MakeDevice(2);
  std::atomic<int> started = 0;
  {
    Execution execution = device->StartRun(StuckInCollective(started));
    WaitUntil([&] { return started == 2; });
    execution = device->StartRun(StuckInCollective(started));
    const Execution queued = device->StartRun(StuckInCollective(started));
  }
  ExpectWorks(*device);
}

TEST_P(WaitingTest, EveryReplicaSeesOneOrderAndSynchronizeWaitsForIt) {
  const auto device = MakeDevice(3, {.max_pending = 4});
  std::vector<int> seen[3];
  std::vector<int> expected;
  std::vector<Execution> executions;
  for (int i = 0; i < 300; ++i) {
    const auto note = [&, i](Replica& replica) {
      seen[replica.rank()].push_back(i);
      return absl::OkStatus();
    };
    if (i % 7 == 0) {
      ASSERT_OK(device->Run(note));
    } else {
      executions.push_back(device->StartRun(note));
    }
    expected.push_back(i);
  }
  ASSERT_OK(device->Synchronize());
  for (const auto& order : seen) EXPECT_EQ(order, expected);
}

TEST_P(WaitingTest, ALaunchWaitsForRoom) {
  const auto device = MakeDevice(2, {.max_pending = 1});
  Execution stuck = device->StartRun(AwaitStop);
  EXPECT_ERROR(device->StartRun(DoNothing, {.timeout = kShort}).Join(),
               kDeadlineExceeded, "could not start", "max_pending");
  std::jthread impatient([&](const std::stop_token& stop) {
    EXPECT_ERROR(device->Run(DoNothing, {.stop_token = stop}), kCancelled);
  });
  const std::jthread patient([&] { ExpectWorks(*device); });
  absl::SleepFor(kShort);
  impatient = {};
  stuck.Cancel();
}

TEST_P(WaitingTest, SynchronizeGivesUpOnWorkThatIgnoresItsToken) {
  const auto device = MakeDevice(1, {.timeout = kAmple});
  std::atomic<bool> started = false;
  std::atomic<bool> released = false;
  Execution deaf = device->StartRun([&](Replica&) {
    started = true;
    WaitUntil([&] { return released.load(); });
    return absl::OkStatus();
  });
  WaitUntil([&] { return started.load(); });
  EXPECT_ERROR(device->Synchronize(), kDeadlineExceeded, Named("$0"),
               "stop token");
  released = true;
  EXPECT_ERROR(deaf.Join(), kDeadlineExceeded);
}

TEST_P(WaitingTest, ThreadsShareDevicesThatShareComponents) {
  const std::shared_ptr<ParallelDevice> devices[] = {
      MakeDevice(2),
      ParallelDevice::Create({Component(1), Component(0)}).value()};
  std::vector<std::jthread> callers(8);
  for (int32_t caller = 0; caller < 8; ++caller) {
    callers[caller] = std::jthread([&, caller] {
      for (int32_t i = 0; i < 100; ++i) {
        ParallelDevice& device = *devices[(caller + i) % 2];
        if (i % 5 == caller) {
          EXPECT_ERROR(device.AllReduce(PackValues(device, {{1}, {1, 2}})),
                       kInvalidArgument, "shape");
        }
        EXPECT_EQ(
            ValuesOf(device.AllReduce(PackValues(device, {{caller}, {i}}))),
            Values(2, {caller + i}));
      }
    });
  }
}

TEST_P(WaitingTest, ADeviceRefusesALaunchFromItsOwnWork) {
  const auto device = MakeDevice(2);
  const auto other = MakeDevice(2);
  Execution earlier = device->StartRun(DoNothing);
  const auto expect_refusals = [&](Replica&) {
    EXPECT_ERROR(device->Run(DoNothing), kFailedPrecondition, "its own work");
    EXPECT_ERROR(device->StartRun(DoNothing).Join(), kFailedPrecondition);
    EXPECT_ERROR(device->Synchronize(), kFailedPrecondition);
    EXPECT_ERROR(earlier.Join(), kFailedPrecondition, "its own work");
    return absl::OkStatus();
  };
  EXPECT_OK(device->Run(expect_refusals));
  EXPECT_OK(device->Run([&](Replica&) { return other->Run(expect_refusals); }));
  EXPECT_OK(earlier.Join());
}

TEST_P(WaitingTest, CancellationReachesWorkOnAnotherDevice) {
  const auto outer = MakeDevice(1);
  const auto inner = MakeDevice(2);
  std::atomic<int> started = 0;
  const auto stuck = StuckInCollective(started);
  const std::function<absl::Status(Replica&)> ways_to_wait[] = {
      [&](Replica&) { return inner->Run(stuck); },
      [&](Replica&) { return inner->StartRun(stuck).Join().status(); },
      [&](Replica&) {
        const Execution pending = inner->StartRun(stuck);
        return inner->Synchronize();
      }};
  for (const auto& wait : ways_to_wait) {
    started = 0;
    Execution execution = outer->StartRun(wait);
    WaitUntil([&] { return started == 2; });
    execution.Cancel();
    EXPECT_ERROR(execution.Join(), kCancelled);
  }
}

TEST_P(WaitingTest, DevicesThatLaunchOnEachOtherTimeOut) {
  const auto a = MakeDevice(1, {.timeout = absl::Seconds(1)});
  const auto b = MakeDevice(1);
  std::atomic<int> started = 0;
  const auto launch_on = [&](ParallelDevice& other) {
    return [&](Replica&) {
      ++started;
      WaitUntil([&] { return started == 2; });
      return other.Run(DoNothing);
    };
  };
  Execution on_a = a->StartRun(launch_on(*b));
  Execution on_b = b->StartRun(launch_on(*a));
  EXPECT_TRUE(on_b.WaitFor(absl::Minutes(1)));
  absl::Status status = on_a.Join().status();
  status.Update(on_b.Join().status());
  EXPECT_ERROR(status, kDeadlineExceeded);
}

INSTANTIATE_TEST_SUITE_P(On, WaitingTest, ::testing::ValuesIn(Layouts()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace pardev::testing
