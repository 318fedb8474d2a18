#include "device_thread/poller.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace pardev::internal {
namespace {

constexpr absl::Duration kShortestNap = absl::Microseconds(20);

}  // namespace

bool Poller::Pause(absl::Duration timeout) {
  elapsed_ = stopwatch_.Elapsed();
  if (elapsed_ >= timeout) return false;
  if (!backoff_.Spin()) {
    absl::SleepFor(std::clamp(elapsed_ / 32, kShortestNap, kPollInterval));
  }
  return true;
}

}  // namespace pardev::internal
