#include "gpu/waiting.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/notifier.h"
#include "gpu/per_thread.h"

namespace pardev::internal::cuda {
namespace {

std::optional<WaitLimits>& Limits() {
  return PerThread<std::optional<WaitLimits>>();
}

}  // namespace

void SetWaitLimits(WaitLimits limits) { Limits() = std::move(limits); }

absl::Duration ThreadTimeout(absl::Duration otherwise) {
  const std::optional<WaitLimits>& limits = Limits();
  return limits ? limits->timeout : otherwise;
}

bool ThreadShouldStop() {
  const std::optional<WaitLimits>& limits = Limits();
  return limits && limits->stop.stop_requested();
}

bool Poller::Pause() {
  if (backoff_.Spin()) return true;
  const absl::Duration remaining = backoff_.Remaining();
  if (remaining <= absl::ZeroDuration()) return false;
  const absl::Duration waited = absl::FromChrono(Clock::now() - start_);
  absl::SleepFor(std::min({waited / 16, remaining, absl::Milliseconds(1)}));
  return true;
}

bool Poller::IsCancelled() {
  if (!ThreadShouldStop()) return false;
  const Clock::time_point now = Clock::now();
  if (!asked_to_stop_) asked_to_stop_ = now;
  return absl::FromChrono(now - *asked_to_stop_) > kGrace;
}

}  // namespace pardev::internal::cuda
