#ifndef PARDEV_DEVICE_THREAD_POLLER_H_
#define PARDEV_DEVICE_THREAD_POLLER_H_

#include "absl/time/time.h"
#include "device_thread/notifier.h"
#include "device_thread/stopwatch.h"

namespace pardev::internal {

// The longest that a Poller sleeps.
inline constexpr absl::Duration kPollInterval = absl::Milliseconds(1);

// Paces one wait for something that cannot wake this thread: a GPU, a library
// or another process. It may spin briefly, and then takes naps that are short
// beside the time waited so far.
class Poller {
 public:
  using Spin = Backoff::Policy;

  explicit Poller(Spin spin = Spin::kIfCpuIsFree)
      : backoff_(absl::InfiniteDuration(), spin) {}

  // Call between polls, holding no lock. False once `timeout` has passed.
  bool Pause(absl::Duration timeout = absl::InfiniteDuration());

  // In its place, for a caller that has a better way to sleep: spins, or
  // returns false if it is time for that.
  bool SpinOnce(bool may_spin = true) {
    elapsed_ = stopwatch_.Elapsed();
    return may_spin && backoff_.Spin();
  }

  // Up to the last pause, as a Stopwatch counts.
  absl::Duration elapsed() const { return elapsed_; }

 private:
  Backoff backoff_;
  Stopwatch stopwatch_;
  absl::Duration elapsed_;
};

// Blocks until `done()`.
template <typename Done>
void PollUntil(Done done) {
  Poller poller;
  while (!done()) poller.Pause();
}

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_POLLER_H_
