#include "collectives/mpi/pacer.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/notifier.h"

namespace pardev::internal::mpi {
namespace {

// The shortest nap, about 70 us, then adds under a tenth to the wait. The spin
// does not yield, which could give away a whole time slice.
constexpr absl::Duration kSpinTime = absl::Milliseconds(1);
constexpr absl::Duration kShortestNap = absl::Microseconds(20);
constexpr absl::Duration kLongestNap = absl::Milliseconds(2);

}  // namespace

void Pacer::Pause() {
  const Clock::time_point now = Clock::now();
  if (start_ == Clock::time_point()) start_ = now;
  elapsed_ = absl::FromChrono(now - start_);
  if (!may_spin_ || elapsed_ > kSpinTime) {
    absl::SleepFor(std::clamp(elapsed_ / 32, kShortestNap, kLongestNap));
  }
}

}  // namespace pardev::internal::mpi
