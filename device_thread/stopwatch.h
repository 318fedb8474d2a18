#ifndef PARDEV_DEVICE_THREAD_STOPWATCH_H_
#define PARDEV_DEVICE_THREAD_STOPWATCH_H_

#include <chrono>

#include "absl/time/time.h"

namespace pardev::internal {

using Clock = std::chrono::steady_clock;

// Measures a wait for its timeout, and leaves out the time for which the
// process was stopped: by SIGSTOP, a debugger or a scheduler. Its owner reads
// it at least once per period, so a much longer gap is such a stop, and counts
// as one period.
class Stopwatch {
 public:
  // The default suits a loop that polls.
  explicit Stopwatch(absl::Duration timeout = absl::ZeroDuration())
      : timeout_(timeout) {}

  // Since the first call.
  absl::Duration Elapsed();

  // How long to sleep before the next reading. Not positive once the timeout
  // has passed.
  absl::Duration NextSleep();

 private:
  absl::Duration Period() const;

  absl::Duration timeout_;
  Clock::time_point last_;
  Clock::duration elapsed_ = {};
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_STOPWATCH_H_
