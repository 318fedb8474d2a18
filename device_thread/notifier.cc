#include "device_thread/notifier.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <ctime>

#include "absl/time/time.h"
#include "pardev/device_thread/cpus.h"

namespace pardev::internal {
namespace {

static_assert(std::endian::native == std::endian::little,
              "the futex word must be the low half of Notifier's state");

// Several times what a sleep and a wake-up cost, so that replicas which drift
// apart within a training step do not pay for one.
constexpr absl::Duration kSpinTime = absl::Microseconds(250);
// A Poller's shortest nap, about 70 us, then adds under a tenth to the wait.
constexpr absl::Duration kSpinTimeOnOwnCpu = absl::Milliseconds(1);
// The scheduler may have put the awaited thread on this very CPU.
constexpr auto kYieldInterval = std::chrono::microseconds(25);
constexpr auto kCrowdedTime = std::chrono::milliseconds(100);
constexpr int kSpinsPerCheck = 64;
// A yield to a thread that shares the CPU costs a fraction of a sleep and a
// wake-up. A wait that outlasts this many is not a short one.
constexpr int kMaxTurnsGiven = 16;
constexpr absl::Duration kShortTurn = absl::Microseconds(10);

// The two counts in the high half of Notifier's state.
constexpr uint64_t kOneWorker = uint64_t{1} << 32;
constexpr uint64_t kOneCaller = uint64_t{1} << 48;

// A woken thread counts as awake from the moment that it is notified, since it
// needs a CPU from then on.
struct alignas(kCacheAlignment) AwakeCounts {
  std::atomic<int> awake_workers = 0;
  std::atomic<int> sleeping_callers = 0;
};
AwakeCounts awake_counts;

thread_local bool is_worker = false;

uint64_t ThisSleeper() { return is_worker ? kOneWorker : kOneCaller; }

// Moves the `sleepers` of a Notifier's state into the awake counts (+1) or out
// (-1).
void CountAwake(uint64_t sleepers, int sign) {
  const int workers = static_cast<int>(sleepers % kOneCaller / kOneWorker);
  const int callers = static_cast<int>(sleepers / kOneCaller);
  if (workers != 0) awake_counts.awake_workers += sign * workers;
  if (callers != 0) awake_counts.sleeping_callers -= sign * callers;
}

bool RunnableThreadsFitCpus() {
  const bool caller_awake = !is_worker || awake_counts.sleeping_callers.load(
                                              std::memory_order_relaxed) <= 0;
  const int runnable =
      awake_counts.awake_workers.load(std::memory_order_relaxed) +
      (caller_awake ? 1 : 0);
  const int cpus = UsableCpuCount();
  return cpus > 1 && runnable <= cpus;
}

// Whether another thread has waited on this CPU since this one last did, as
// when another program has pushed both onto it.
bool CpuHasChangedHands() {
  struct alignas(kCacheAlignment) Cpu {
    std::atomic<const void*> last_thread = nullptr;
  };
  static std::array<Cpu, 256> cpus;
  auto& last =
      cpus[static_cast<size_t>(sched_getcpu()) % cpus.size()].last_thread;
  if (last.load(std::memory_order_relaxed) == &is_worker) return false;
  last.store(&is_worker, std::memory_order_relaxed);
  return true;
}

// A yield to another program costs a whole time slice, whereas a sleeper runs
// as soon as it is woken. So after such a yield, this returns false for a
// while.
bool YieldUnlessCrowded() {
  thread_local Clock::time_point crowded_until;
  const Clock::time_point start = Clock::now();
  if (start < crowded_until) return false;
  sched_yield();
  const Clock::time_point end = Clock::now();
  const int rivals = awake_counts.awake_workers.load(std::memory_order_relaxed);
  if (absl::FromChrono(end - start) > kSpinTime + (rivals * kShortTurn)) {
    crowded_until = end + kCrowdedTime;
  }
  return true;
}

}  // namespace

void WorkerScope::Prepare() {
  UsableCpuCount();
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] {
        awake_counts.awake_workers = is_worker ? 1 : 0;
        awake_counts.sleeping_callers = 0;
      });
}

WorkerScope::WorkerScope() {
  is_worker = true;
  ++awake_counts.awake_workers;
}

WorkerScope::~WorkerScope() {
  --awake_counts.awake_workers;
  is_worker = false;
}

bool Backoff::Spin() {
  if (spins_ % kSpinsPerCheck == 0) {
    const bool owns_cpu = policy_ == Policy::kOnOwnCpu;
    if (policy_ == Policy::kNever) return false;
    if (!owns_cpu && (!RunnableThreadsFitCpus() || CpuHasChangedHands())) {
      if (timeout_ <= absl::ZeroDuration() || turns_given_ == kMaxTurnsGiven) {
        return false;
      }
      ++turns_given_;
      return YieldUnlessCrowded();
    }
    if (spins_ > 0) {
      const absl::Duration elapsed = stopwatch_.Elapsed();
      if (elapsed > (owns_cpu ? kSpinTimeOnOwnCpu : kSpinTime) ||
          elapsed > timeout_) {
        return false;
      }
      if (elapsed > absl::FromChrono(kYieldInterval * (yields_ + 1))) {
        if (!YieldUnlessCrowded()) return false;
        ++yields_;
        return true;
      }
    }
  }
  ++spins_;
  PauseCpu();
  return true;
}

uint32_t Notifier::Enlist() {
  CountAwake(ThisSleeper(), -1);
  return static_cast<uint32_t>(state_.fetch_add(ThisSleeper()));
}

void Notifier::Sleep(uint32_t epoch, absl::Duration timeout) {
  // The caller sleeps again after an early return, as it does after a signal.
  const timespec limit = absl::ToTimespec(std::min(timeout, absl::Hours(24)));
  syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, epoch,
          timeout == absl::InfiniteDuration() ? nullptr : &limit);
}

void Notifier::Delist(uint32_t epoch) {
  uint64_t state = state_.load();
  while (static_cast<uint32_t>(state) == epoch) {
    if (state_.compare_exchange_weak(state, state - ThisSleeper())) {
      CountAwake(ThisSleeper(), +1);
      return;
    }
  }
}

void Notifier::WakeSleepers() {
  uint64_t state = state_.load();
  while (state >= kOneWorker) {
    const uint32_t next_epoch = static_cast<uint32_t>(state) + 1;
    if (state_.compare_exchange_weak(state, next_epoch)) {
      CountAwake(state, +1);
      syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, INT_MAX);
      return;
    }
  }
}

}  // namespace pardev::internal
