// What a program may do to its own process, around the library.

#ifndef PARDEV_TESTS_SUPPORT_PROCESS_STATE_H_
#define PARDEV_TESTS_SUPPORT_PROCESS_STATE_H_

#include <pthread.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <cfenv>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <fstream>

#include "absl/base/config.h"
#include "absl/time/time.h"

namespace pardev::testing {

// A sanitizer reserves terabytes, so it cannot run under LimitAddressSpace.
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// Sends the process `signal` after `delay`, and then every `period` unless that
// is zero.
class SignalTimer {
 public:
  SignalTimer(int signal, absl::Duration delay, absl::Duration period) {
    sigevent event = {.sigev_signo = signal, .sigev_notify = SIGEV_SIGNAL};
    timer_create(CLOCK_MONOTONIC, &event, &timer_);
    const itimerspec times = {absl::ToTimespec(period),
                              absl::ToTimespec(delay)};
    timer_settime(timer_, 0, &times, nullptr);
  }
  SignalTimer(const SignalTimer&) = delete;
  SignalTimer& operator=(const SignalTimer&) = delete;
  ~SignalTimer() { timer_delete(timer_); }

 private:
  timer_t timer_ = {};
};

// While it lives, a timer interrupts system calls, and a profiler's clock
// interrupts whichever threads compute. The handler uses their stacks.
class SignalStorm {
 public:
  explicit SignalStorm(absl::Duration period)
      : timer_(Catch(SIGUSR1), period, period) {
    Catch(SIGPROF);
    const itimerval ticks = {absl::ToTimeval(period), absl::ToTimeval(period)};
    setitimer(ITIMER_PROF, &ticks, nullptr);
  }
  ~SignalStorm() {
    const itimerval never = {};
    setitimer(ITIMER_PROF, &never, nullptr);
  }

 private:
  static int Catch(int signal) {
    struct sigaction action = {};
    action.sa_handler = [](int) {
      volatile uint64_t frame[256];
      for (volatile uint64_t& word : frame) word = ~uint64_t{0};
    };
    sigaction(signal, &action, nullptr);
    return signal;
  }

  SignalTimer timer_;
};

// Stops all threads for `time`, as SIGSTOP and SIGCONT from outside do.
inline void StopProcessFor(absl::Duration time) {
  const SignalTimer wake(SIGCONT, time, /*period=*/time);
  raise(SIGSTOP);
}

// While it lives, the calling thread rounds as told, and flushes subnormals.
class OddFloatMode {
 public:
  explicit OddFloatMode(int rounding = FE_UPWARD) {
    fegetenv(&outer_);
    fesetround(rounding);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
  }
  OddFloatMode(const OddFloatMode&) = delete;
  OddFloatMode& operator=(const OddFloatMode&) = delete;
  ~OddFloatMode() { fesetenv(&outer_); }

 private:
  fenv_t outer_ = {};
};

// While it lives, no thread with the default stack can start. `ulimit -u` would
// not bind root.
class NoNewThreads {
 public:
  NoNewThreads() {
    pthread_getattr_default_np(&attributes_);
    pthread_attr_getstacksize(&attributes_, &stack_size_);
    SetDefaultStack(size_t{1} << 60);
  }
  NoNewThreads(const NoNewThreads&) = delete;
  NoNewThreads& operator=(const NoNewThreads&) = delete;
  ~NoNewThreads() {
    SetDefaultStack(stack_size_);
    pthread_attr_destroy(&attributes_);
  }

 private:
  void SetDefaultStack(size_t bytes) {
    pthread_attr_setstacksize(&attributes_, bytes);
    pthread_setattr_default_np(&attributes_);
  }

  pthread_attr_t attributes_ = {};
  size_t stack_size_ = 0;
};

// While it lives, the process can map only `room` more bytes.
class LimitAddressSpace {
 public:
  explicit LimitAddressSpace(size_t room) {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &outer_);
    const rlimit limit = {(pages * getpagesize()) + room, outer_.rlim_max};
    setrlimit(RLIMIT_AS, &limit);
  }
  LimitAddressSpace(const LimitAddressSpace&) = delete;
  LimitAddressSpace& operator=(const LimitAddressSpace&) = delete;
  ~LimitAddressSpace() { setrlimit(RLIMIT_AS, &outer_); }

 private:
  rlimit outer_ = {};
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_SUPPORT_PROCESS_STATE_H_
