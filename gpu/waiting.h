// How long a thread waits for a GPU.

#ifndef PARDEV_GPU_WAITING_H_
#define PARDEV_GPU_WAITING_H_

#include <stop_token>

#include "absl/time/time.h"
#include "device_thread/stopwatch.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal::cuda {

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

// Tells a polling loop when the thread has been asked to stop for kGrace.
class StopGrace {
 public:
  bool HasPassed() {
    return ThreadShouldStop() && since_asked_.Elapsed() > kGrace;
  }

 private:
  Stopwatch since_asked_;
};

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_WAITING_H_
