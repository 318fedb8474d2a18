#include "device_thread/poller.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace pardev::internal {
namespace {

// The shortest nap, about 70 us, then adds under a tenth to the wait. This spin
// does not yield, which could give away a whole time slice.
constexpr absl::Duration kSpinOnOwnCpu = absl::Milliseconds(1);
constexpr absl::Duration kShortestNap = absl::Microseconds(20);

}  // namespace

bool Poller::Pause(absl::Duration timeout) {
  elapsed_ = stopwatch_.Elapsed();
  if (elapsed_ >= timeout) return false;
  if (spin_ == Spin::kOnOwnCpu ? elapsed_ > kSpinOnOwnCpu : !backoff_.Spin()) {
    absl::SleepFor(std::clamp(elapsed_ / 32, kShortestNap, kPollInterval));
  }
  return true;
}

}  // namespace pardev::internal
