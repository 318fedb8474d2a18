#include "pardev/device_thread/device_thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <latch>
#include <memory>
#include <optional>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "device_thread/cgroup.h"
#include "device_thread/work_queue.h"
#include "pardev/device_thread/cpus.h"
#include "tests/support/status_matchers.h"

namespace pardev {
namespace {

constexpr absl::Duration kShort = absl::Milliseconds(20);

absl::Status AwaitStop(const std::stop_token& stop) {
  while (!stop.stop_requested()) absl::SleepFor(absl::Milliseconds(1));
  return absl::CancelledError("stopped");
}

DeviceThread::Work Returns(const absl::Status& status) {
  return [status](const std::stop_token&) { return status; };
}

template <typename Function>
DeviceThread::Work Calls(const Function& function) {
  return [function](const std::stop_token&) {
    function();
    return absl::OkStatus();
  };
}

TEST(DeviceThreadTest, RunsWorkInOrderOnOneOtherThread) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  const std::thread::id caller = std::this_thread::get_id();
  int next = 0;
  for (int i = 0; i < 4 * DeviceThread::kMaxPending; ++i) {
    ASSERT_OK(thread->StartExecute(Calls([&, i] {
      EXPECT_NE(std::this_thread::get_id(), caller);
      EXPECT_EQ(next++, i);
    })));
  }
  EXPECT_OK(thread->Join());
  EXPECT_EQ(next, 4 * DeviceThread::kMaxPending);
}

TEST(DeviceThreadTest, ServesManyCallersAndWakesFromSleep) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  int runs = 0;
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int i = 0; i < 500; ++i) {
        if (i % 100 == 0) absl::SleepFor(kShort);
        EXPECT_OK(thread->StartExecute(Calls([&] { ++runs; })));
        EXPECT_OK(thread->Join());
      }
    });
  }
  callers.clear();
  EXPECT_EQ(runs, 2000);
}

TEST(DeviceThreadTest, JoinReportsTheFirstRealErrorOnce) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  ASSERT_OK(
      thread->StartExecute(Returns(absl::CancelledError("hides nothing"))));
  ASSERT_OK(
      thread->StartExecute(Calls([] { throw std::runtime_error("first"); })));
  ASSERT_OK(thread->StartExecute(Returns(absl::InternalError("second"))));
  EXPECT_ERROR(thread->Join(), kUnknown, "first");
  EXPECT_OK(thread->Join());
  EXPECT_ERROR(thread->StartExecute(nullptr), kInvalidArgument, "empty");
}

TEST(DeviceThreadTest, WaitsTimeOutAndCancelClearsTheQueue) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  int runs = 0;
  ASSERT_OK(thread->StartExecute(AwaitStop));
  for (int i = 1; i < DeviceThread::kMaxPending; ++i) {
    ASSERT_OK(thread->StartExecute(Calls([&] { ++runs; })));
  }
  EXPECT_ERROR(thread->StartExecute(AwaitStop, kShort), kDeadlineExceeded,
               "256");
  EXPECT_ERROR(thread->Join(kShort), kDeadlineExceeded, "20ms");
  thread->Cancel();
  EXPECT_ERROR(thread->Join(), kCancelled);
  ASSERT_OK(thread->StartExecute(Calls([&] { ++runs; })));
  EXPECT_OK(thread->Join());
  EXPECT_EQ(runs, 1);
}

TEST(DeviceThreadTest, DestructionCancelsAndWaits) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  std::latch started(1);
  bool returned = false;
  ASSERT_OK(thread->StartExecute([&](const std::stop_token& stop) {
    started.count_down();
    returned = absl::IsCancelled(AwaitStop(stop));
    return absl::OkStatus();
  }));
  started.wait();
  thread.reset();
  EXPECT_TRUE(returned);
}

TEST(DeviceThreadTest, ItsOwnWorkCannotWaitForItButMayDestroyIt) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  std::promise<void> queued;
  const auto destroyed = std::make_shared<std::promise<void>>();
  ASSERT_OK(thread->StartExecute(Calls([&, destroyed] {
    queued.get_future().wait();
    EXPECT_ERROR(thread->Join(), kFailedPrecondition, "its own");
    EXPECT_ERROR(thread->StartExecute(AwaitStop), kFailedPrecondition,
                 "its own");
    thread.reset();
    destroyed->set_value();
  })));
  queued.set_value();
  destroyed->get_future().wait();
  EXPECT_EQ(thread, nullptr);
}

TEST(DeviceThreadTest, AForkedChildGetsAnError) {
  ASSERT_OK_AND_ASSIGN(auto thread, DeviceThread::Create());
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    const bool refused =
        absl::IsFailedPrecondition(thread->StartExecute(AwaitStop)) &&
        absl::IsFailedPrecondition(thread->Join());
    thread.reset();
    std::_Exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(DeviceThreadTest, AppliesItsOptions) {
  constexpr size_t kStack = 24 << 20;
  constexpr size_t kGuard = 128 << 10;
  unsigned cpu = 0;
  unsigned node = 0;
  ASSERT_EQ(getcpu(&cpu, &node), 0);
  ASSERT_OK_AND_ASSIGN(
      auto thread, DeviceThread::Create({.name = "a rather long thread name",
                                         .stack_size = kStack,
                                         .guard_size = kGuard,
                                         .cpus = {static_cast<int>(cpu)},
                                         .numa_node = node}));
  ASSERT_OK(thread->StartExecute(Calls([&] {
    char name[16] = {};
    pthread_getname_np(pthread_self(), name, sizeof(name));
    EXPECT_STREQ(name, "a rather long t");
    pthread_attr_t attributes;
    pthread_getattr_np(pthread_self(), &attributes);
    size_t stack = 0;
    size_t guard = 0;
    pthread_attr_getstacksize(&attributes, &stack);
    pthread_attr_getguardsize(&attributes, &guard);
    pthread_attr_destroy(&attributes);
    EXPECT_GE(stack, kStack);
    EXPECT_EQ(guard, kGuard);
    cpu_set_t mask;
    sched_getaffinity(0, sizeof(mask), &mask);
    EXPECT_EQ(CPU_COUNT(&mask), 1);
    EXPECT_TRUE(CPU_ISSET(cpu, &mask));
  })));
  EXPECT_OK(thread->Join());
}

TEST(DeviceThreadTest, RefusesOptionsThatCannotBeMet) {
  EXPECT_ERROR(DeviceThread::Create({.stack_size = 1}), kInvalidArgument,
               "stack");
  EXPECT_ERROR(DeviceThread::Create({.cpus = {99999}}), kInvalidArgument,
               "CPU 99999");
  EXPECT_ERROR(DeviceThread::Create({.cpus = {-1}}), kInvalidArgument,
               "CPU -1");
  EXPECT_ERROR(DeviceThread::Create({.numa_node = 9999}), kInvalidArgument,
               "node 9999");
}

TEST(WorkQueueTest, CallersAndTheThreadRunEachClosureOnceAndInOrder) {
  const auto thread = internal::WorkQueue::StartThread({}, 4).value();
  internal::WorkQueue& queue = internal::WorkQueue::Of(*thread);
  uint64_t last = 0;
  for (uint64_t number = 1; number <= 5000; ++number) {
    queue.Push([&last, number](int) { EXPECT_EQ(++last, number); });
    // Long runs of help make the thread doze. Some closures find others ahead.
    if (number % 100 != 0) queue.TryRun(number);
    if (number % 300 != 0) {
      ASSERT_TRUE(queue.WaitFor(number, absl::Minutes(1)));
    }
  }
  EXPECT_EQ(last, 5000);
}

TEST(CpusTest, CountsFitTheMachine) {
  EXPECT_GE(UsableCoreCount(), 1);
  EXPECT_LE(UsableCpuCount(), std::thread::hardware_concurrency());
}

TEST(CpusTest, FindsTheTightestCgroupQuota) {
  const std::filesystem::path root =
      absl::StrCat(::testing::TempDir(), "pardev_cgroup_", getpid());
  const auto write = [&](const char* path, const char* text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  EXPECT_EQ(internal::CgroupCpuQuota(root), std::nullopt);

  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(internal::CgroupCpuQuota(root), std::nullopt);
  write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  EXPECT_EQ(internal::CgroupCpuQuota(root), 1.5);

  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(internal::CgroupCpuQuota(root), std::nullopt);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(internal::CgroupCpuQuota(root), 3);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace pardev
