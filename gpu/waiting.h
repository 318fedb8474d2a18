// How long a thread waits for a GPU, and how it polls meanwhile.

#ifndef PARDEV_GPU_WAITING_H_
#define PARDEV_GPU_WAITING_H_

#include <optional>
#include <stop_token>

#include "absl/time/time.h"
#include "device_thread/notifier.h"

namespace pardev::internal::cuda {

inline constexpr absl::Duration kDefaultTimeout = absl::Minutes(10);

// How long a wait may go on once asked to stop. A healthy GPU usually ends it
// sooner, so that a read succeeds in a failed execution, as it does on a CPU.
inline constexpr absl::Duration kGrace = absl::Seconds(1);

// What bounds the waits of a thread that runs a parallel device's work.
struct WaitLimits {
  absl::Duration timeout;
  std::stop_token stop;
};

// Applies to the calling thread while it lives, or until the next call.
void SetWaitLimits(WaitLimits limits);

// The calling thread's timeout, if it has been given one.
absl::Duration ThreadTimeout(absl::Duration otherwise = kDefaultTimeout);

// Whether the calling thread has been asked to stop.
bool ThreadShouldStop();

// Paces a polling loop, so that it ends at most a sixteenth late.
class Poller {
 public:
  explicit Poller(absl::Duration timeout) : backoff_(timeout, true) {}

  // Returns false once the time is up.
  bool Pause();

  // Whether this has found the thread asked to stop for kGrace.
  bool IsCancelled();

 private:
  Backoff backoff_;
  Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> asked_to_stop_;
};

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_WAITING_H_
