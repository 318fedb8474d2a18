#include "gpu/waiting.h"

#include <optional>
#include <utility>

#include "absl/time/time.h"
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

}  // namespace pardev::internal::cuda
