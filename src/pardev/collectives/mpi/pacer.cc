#include "pardev/collectives/mpi/pacer.h"

#include <sched.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "pardev/device_thread/notifier.h"

namespace pardev::internal::mpi {
namespace {

constexpr int kPollsWithoutClock = 32;
// The shortest nap, about 70 us, then adds under a tenth to the wait.
constexpr absl::Duration kSpinTime = absl::Milliseconds(1);
// The scheduler may have put the awaited process on this very CPU.
constexpr absl::Duration kYieldInterval = absl::Microseconds(50);
constexpr absl::Duration kShortestNap = absl::Microseconds(20);
constexpr absl::Duration kLongestNap = absl::Milliseconds(2);

}  // namespace

void Pacer::Pause() {
  if (polls_ < kPollsWithoutClock) {
    if (++polls_ == kPollsWithoutClock) start_ = Clock::now();
    return;
  }
  elapsed_ = absl::FromChrono(Clock::now() - start_);
  if (!may_spin_ || elapsed_ > kSpinTime) {
    absl::SleepFor(std::clamp(elapsed_ / 32, kShortestNap, kLongestNap));
  } else if (elapsed_ > kYieldInterval * (yields_ + 1)) {
    ++yields_;
    sched_yield();
  }
}

}  // namespace pardev::internal::mpi
