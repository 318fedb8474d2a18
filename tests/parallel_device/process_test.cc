// Teardown, signals, fork and idle CPU use.

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tests/parallel_device/fixture.h"

namespace pardev::testing {
namespace {

class ProcessTest : public ParallelDeviceTest {
 protected:
  // Death tests run this program again, rather than fork among its threads.
  ProcessTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

// Runs `check` in a forked child, which an alarm kills if it hangs.
void ExpectInChild(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    std::_Exit(check() ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_F(ProcessTest, DestroyingTheDeviceCancelsAPendingCollective) {
  std::atomic<int> started = 0;
  ASSERT_OK(context_->RegisterFunction(
      "Stuck",
      [&](FunctionScope& scope, absl::Span<const Tensor>,
          const Attributes&) -> absl::StatusOr<Tensors> {
        PARDEV_RETURN_IF_ERROR(StuckInCollective(started)(*scope.replica()));
        return Tensors();
      }));
  auto device = MakeDevice(2);
  Execution execution =
      device->StartExecute({"Stuck"}, {PackValues(*device, {{1}, {2}})});
  WaitUntil([&] { return started == 2; });
  device.reset();
  EXPECT_ERROR(execution.Join(), kCancelled, "Stuck");
}

TEST_F(ProcessTest, TensorsKeepTheirDeviceUsableAndThenFreeIt) {
  auto device = MakeDevice(2);
  Tensor x = PackValues(*device, {{1}, {2}});
  const std::weak_ptr<Device> watcher = x->device();
  device.reset();
  EXPECT_EQ(ValuesOf(ParallelTensor::From(x)->parallel_device().AllReduce(x)),
            Values(2, {3}));
  x.reset();
  EXPECT_TRUE(watcher.expired());
}

TEST_F(ProcessTest, WorkMayDropItsOwnDeviceAndExecution) {
  auto device = MakeDevice(2);
  EXPECT_ERROR(device->Run([&](Replica& replica) {
    if (replica.rank() == 1) device.reset();
    return AwaitStop(replica);
  }),
               kCancelled);

  device = MakeDevice(1);
  std::optional<Execution> execution;
  std::atomic<int> stage = 0;
  execution = device->StartRun([&](Replica&) {
    WaitUntil([&] { return stage == 1; });
    execution.reset();
    return absl::OkStatus();
  });
  stage = 1;
  EXPECT_OK(device->Synchronize());
  EXPECT_FALSE(execution.has_value());
  ExpectWorks(*device);
}

TEST_F(ProcessTest, ExitWithWorkPending) {
  const auto program = [&] {
    alarm(30);
    static std::atomic<int> started = 0;
    static const auto device = MakeDevice(2);
    static const Execution pending =
        device->StartRun(StuckInCollective(started));
    WaitUntil([] { return started == 2; });
    std::exit(0);
  };
  EXPECT_EXIT(program(), ::testing::ExitedWithCode(0), "^$");
}

TEST_F(ProcessTest, CtrlCStopsAProgramThatWaitsForAnAbsentPeer) {
  const auto program = [&] {
    std::signal(SIGINT, SIG_DFL);  // Background jobs start with it ignored.
    std::atomic<int> started = 0;
    const std::jthread user([&] {
      WaitUntil([&] { return started == 2; });
      alarm(1);
      kill(getpid(), SIGINT);
    });
    MakeDevice(2)->Run(StuckInCollective(started)).IgnoreError();
  };
  EXPECT_EXIT(program(), ::testing::KilledBySignal(SIGINT), "");
}

TEST_F(ProcessTest, SignalsThatTheProgramHandlesDoNotDisturbAWait) {
  const auto previous = std::signal(SIGUSR1, [](int) {});
  const pthread_t caller = pthread_self();
  EXPECT_OK(MakeDevice(2)->Run([&](Replica& replica) {
    for (int i = 0; replica.rank() == 1 && i < 20; ++i) {
      absl::SleepFor(absl::Milliseconds(2));
      pthread_kill(caller, SIGUSR1);
    }
    return replica.Barrier();
  }));
  std::signal(SIGUSR1, previous);
}

TEST_F(ProcessTest, ATimeoutThatPassesDuringAPauseStillNamesTheCollective) {
  sigevent resume = {.sigev_signo = SIGCONT, .sigev_notify = SIGEV_SIGNAL};
  timer_t timer = {};
  ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &resume, &timer), 0);
  const auto paused = [&](Replica& replica) {
    if (replica.rank() == 0) return replica.Barrier();
    absl::SleepFor(absl::Milliseconds(500));
    const itimerspec soon = {.it_interval = {.tv_sec = 1},
                             .it_value = {.tv_sec = 3}};
    timer_settime(timer, 0, &soon, nullptr);
    kill(getpid(), SIGSTOP);
    return AwaitStop(replica);
  };
  EXPECT_ERROR(MakeDevice(2)->Run(paused, {.timeout = absl::Seconds(3)}),
               kDeadlineExceeded, "barrier() timed out");
  timer_delete(timer);
}

TEST_F(ProcessTest, WaitingAndIdlingCostAlmostNoCpu) {
  const auto device = MakeDevice(8);
  ExpectWorks(*device);
  const std::clock_t start = std::clock();
  ASSERT_OK(device->Run([](Replica& replica) {
    if (replica.rank() == 5) absl::SleepFor(absl::Seconds(1));
    return replica.Barrier();
  }));
  absl::SleepFor(absl::Seconds(1));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 10);
}

TEST_F(ProcessTest, AForkedChildGetsErrorsAndCanTearDown) {
  auto device = MakeDevice(2);
  std::atomic<int> started = 0;
  std::optional pending = device->StartRun(StuckInCollective(started));
  auto communicators = CreateSharedMemoryCommunicators(2).value();
  WaitUntil([&] { return started == 2; });
  ExpectInChild([&] {
    bool refused = true;
    for (const absl::Status& status :
         {device->Run(DoNothing), device->Synchronize(),
          pending->Join().status(), communicators[0]->Barrier()}) {
      refused &=
          IsError(status, absl::StatusCode::kFailedPrecondition, {"fork"});
    }
    device->CancelAll();
    pending.reset();
    device.reset();
    communicators.clear();
    return refused;
  });
  pending.reset();
  ExpectWorks(*device);
}

TEST_F(ProcessTest, AChildForkedAtOnceCanCreateItsOwnDevice) {
  if (PARDEV_TESTS_ARE_SANITIZED) {
    GTEST_SKIP() << "sanitizers cannot start threads after a threaded fork";
  }
  const auto device = MakeDevice(2);
  ExpectInChild([] {
    const auto context = Context::Create().value();
    return context->CreateParallelDevice("custom:0", {"cpu:0", "cpu:1"})
        .value()
        ->Barrier()
        .ok();
  });
}

TEST_F(ProcessTest, AChildForkedByAReplicaGetsAnError) {
  EXPECT_OK(MakeDevice(2)->Run([](Replica& replica) {
    ExpectInChild(
        [&] { return absl::IsFailedPrecondition(replica.Barrier()); });
    return replica.Barrier();
  }));
}

}  // namespace
}  // namespace pardev::testing
