#include "device_thread/stopwatch.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/time/time.h"

namespace pardev::internal {
namespace {

constexpr auto kShortestPeriod = std::chrono::milliseconds(10);
// A busy machine may wake a thread four periods late, up to this.
constexpr absl::Duration kLongestDelay = absl::Milliseconds(100);

}  // namespace

absl::Duration Stopwatch::Period() const {
  return std::max(timeout_ / 16, absl::FromChrono(kShortestPeriod));
}

absl::Duration Stopwatch::Elapsed() {
  const Clock::time_point now = Clock::now();
  const Clock::time_point last = std::exchange(last_, now);
  if (last == Clock::time_point()) return absl::ZeroDuration();
  Clock::duration gap = now - last;
  if (gap > kShortestPeriod) {
    const absl::Duration period = Period();
    if (absl::FromChrono(gap) > period + std::min(4 * period, kLongestDelay)) {
      gap = absl::ToChronoNanoseconds(period);
    }
  }
  elapsed_ += gap;
  return absl::FromChrono(elapsed_);
}

absl::Duration Stopwatch::NextSleep() {
  if (timeout_ == absl::InfiniteDuration()) return timeout_;
  return std::min(timeout_ - Elapsed(), Period());
}

}  // namespace pardev::internal
