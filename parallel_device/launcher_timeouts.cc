// What a Launcher does on its watchdog's thread.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "parallel_device/launcher.h"

namespace pardev::internal {
namespace {

// How often the watchdog listens for other processes while an execution is
// pending.
constexpr absl::Duration kListenInterval = absl::Milliseconds(20);

}  // namespace

// How often the watchdog looks at a launch with `timeout`.
absl::Duration Launcher::PatrolInterval(absl::Duration timeout) {
  return std::max(timeout / 16, absl::Milliseconds(1));
}

void Launcher::Watch(absl::Duration timeout) {
  watchdog_->PatrolWithin(timeout == timeout_ ? patrol_interval_
                                              : PatrolInterval(timeout));
  if (coordinator_ != nullptr) watchdog_->PatrolWithin(kListenInterval);
}

Launcher::Progress Launcher::CurrentProgress() const {
  if (pending_.empty()) return {};
  const Launch& oldest = *pending_.front().launch;
  return {oldest.number(), oldest.unfinished(),
          team_.group == nullptr ? 0 : team_.group->roster().CallsEntered(),
          coordinator_ == nullptr ? 0 : coordinator_->waits()};
}

std::string Launcher::LastCalls(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  return absl::StrCat("; ", team_.group->roster().LastCalls(number));
}

absl::Duration Launcher::Patrol() {
  const absl::Duration next_patrol = ExpireStalled();
  if (coordinator_ == nullptr) return next_patrol;
  const std::vector<std::shared_ptr<Launch>> launches = PendingLaunches();
  for (const std::shared_ptr<Launch>& launch : launches) {
    launch->HeedOtherProcesses(/*poll=*/launch == launches.front());
  }
  return launches.empty() ? next_patrol
                          : std::min(next_patrol, kListenInterval);
}

// Fails the launches whose timeout has passed without progress. The oldest goes
// alone, since those behind it may well succeed once it gives way.
absl::Duration Launcher::ExpireStalled() {
  absl::InlinedVector<std::shared_ptr<Launch>, 1> stalled;
  absl::Duration next_patrol = absl::InfiniteDuration();
  {
    const std::scoped_lock lock(mutex_);
    DropFinished();
    const Progress progress = CurrentProgress();
    const bool progressed = std::exchange(last_progress_, progress) != progress;
    for (auto& [launch, quiet, overdue_at] : pending_) {
      if (launch->failed() || launch->finished()) continue;
      // A wait for other processes has its own deadline, and a better error.
      // A launch behind it that is no less patient waits for that verdict.
      const bool waits =
          coordinator_ != nullptr && coordinator_->is_waiting() &&
          launch->timeout() >= pending_.front().launch->timeout();
      if (progressed || waits || !quiet) {
        quiet.emplace(launch->timeout());
        overdue_at.reset();
      }
      const absl::Duration interval = PatrolInterval(launch->timeout());
      next_patrol = std::min(next_patrol, interval);
      const absl::Duration elapsed = quiet->Elapsed();
      if (elapsed <= launch->timeout()) continue;
      // An extra interval lets a collective's own deadline speak first.
      if (!overdue_at) overdue_at = elapsed;
      if (elapsed - *overdue_at >= interval &&
          (stalled.empty() || stalled[0] != pending_.front().launch)) {
        stalled.push_back(launch);
      }
    }
  }
  for (const std::shared_ptr<Launch>& launch : stalled) launch->Expire();
  return next_patrol;
}

}  // namespace pardev::internal
