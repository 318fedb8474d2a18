// Waiting: spin briefly while there is a CPU to spare, or else let the threads
// that share this one run, and then sleep.

#ifndef PARDEV_DEVICE_THREAD_NOTIFIER_H_
#define PARDEV_DEVICE_THREAD_NOTIFIER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "device_thread/stopwatch.h"

namespace pardev::internal {

// Data that different threads write is kept this far apart: two cache lines,
// since processors fetch them in pairs.
inline constexpr size_t kCacheAlignment = 128;

// One turn of a spin.
inline void PauseCpu() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Counts the calling thread, while this lives, among those that compete for
// the CPUs. All other threads together count as one.
class WorkerScope {
 public:
  // Does the one-time set-up, before the thread is started. If that thread did
  // it during a fork(), the child would inherit a lock that nobody releases.
  static void Prepare();

  WorkerScope();
  WorkerScope(const WorkerScope&) = delete;
  WorkerScope& operator=(const WorkerScope&) = delete;
  ~WorkerScope();
};

// Paces one wait. Reads the clock only once the wait is no longer short.
class Backoff {
 public:
  enum class Policy : uint8_t {
    kNever,
    kIfCpuIsFree,  // Judging by this process's threads.
    kOnOwnCpu,     // For longer, since the caller knows that it has a CPU.
  };

  Backoff(absl::Duration timeout, Policy policy)
      : timeout_(timeout), policy_(policy), stopwatch_(timeout) {}

  // Pauses for a few cycles or yields, or returns false if it is time to sleep.
  bool Spin();

  absl::Duration NextSleep() { return stopwatch_.NextSleep(); }

 private:
  absl::Duration timeout_;
  Policy policy_;
  int spins_ = 0;
  int yields_ = 0;
  int turns_given_ = 0;
  Stopwatch stopwatch_;
};

// Lets threads wait for a condition on atomics. Whoever makes the condition
// true then calls NotifyAll, which is one load while nobody sleeps. Both the
// write and the condition's reads must be sequentially consistent.
class Notifier {
 public:
  // Returns true as soon as `ready()` does, or false after `timeout`, as a
  // Stopwatch counts it.
  template <typename Ready>
  bool Wait(Ready ready, absl::Duration timeout = absl::InfiniteDuration(),
            bool may_spin = true) {
    if (ready()) return true;
    Backoff backoff(timeout, may_spin ? Backoff::Policy::kIfCpuIsFree
                                      : Backoff::Policy::kNever);
    while (backoff.Spin()) {
      if (ready()) return true;
    }
    while (true) {
      const absl::Duration sleep = backoff.NextSleep();
      if (sleep <= absl::ZeroDuration()) return ready();
      const uint32_t epoch = Enlist();
      const bool was_ready = ready();
      if (!was_ready) Sleep(epoch, sleep);
      Delist(epoch);
      if (was_ready || ready()) return true;
    }
  }

  void NotifyAll() {
    if (state_.load() >> 32 != 0) WakeSleepers();
  }

 private:
  uint32_t Enlist();
  void Sleep(uint32_t epoch, absl::Duration timeout);
  void Delist(uint32_t epoch);
  void WakeSleepers();

  // The low half is the futex word, an epoch that each wake-up advances. The
  // high half counts the sleepers of this epoch.
  std::atomic<uint64_t> state_ = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_NOTIFIER_H_
