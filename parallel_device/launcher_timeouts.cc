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
constexpr absl::Duration kListenInterval = absl::Milliseconds(5);

// How late a replica may be to notice its own deadline on a busy machine.
constexpr absl::Duration kWakeUpTime = absl::Milliseconds(500);

}  // namespace

// How often the watchdog looks at an execution with `timeout`.
absl::Duration Launcher::CheckInterval(absl::Duration timeout) {
  return std::max(timeout / 16, absl::Milliseconds(1));
}

void Launcher::Watch(absl::Duration timeout) {
  watchdog_->CheckWithin(timeout == timeout_ ? check_interval_
                                             : CheckInterval(timeout));
  if (coordinator_ != nullptr) watchdog_->CheckWithin(kListenInterval);
}

Launcher::Progress Launcher::CurrentProgress() const {
  if (pending_.empty()) return {};
  const ExecutionState& oldest = *pending_.front().state;
  return {oldest.number(), oldest.unfinished(),
          comms_.group == nullptr ? 0 : comms_.group->CallsEntered(),
          coordinator_ == nullptr ? 0 : coordinator_->waits()};
}

bool Launcher::WaitsForOtherProcesses() const {
  return coordinator_ != nullptr &&
         (coordinator_->is_waiting() ||
          (comms_.group != nullptr && comms_.group->WaitsForOtherProcesses()));
}

std::string Launcher::LastCalls(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  return absl::StrCat("; ", comms_.group->rank_table().LastCalls(number));
}

absl::Duration Launcher::CheckTimeouts() {
  const absl::Duration next_check = ExpireStalled();
  if (coordinator_ == nullptr) return next_check;
  const std::vector<std::shared_ptr<ExecutionState>> executions =
      PendingExecutions();
  for (const std::shared_ptr<ExecutionState>& state : executions) {
    state->CheckRemoteFailure(/*poll=*/state == executions.front());
  }
  return executions.empty() ? next_check
                            : std::min(next_check, kListenInterval);
}

// Fails the executions whose timeout has passed without progress. The oldest
// goes alone, since those behind it may well succeed once it gives way.
absl::Duration Launcher::ExpireStalled() {
  absl::InlinedVector<std::shared_ptr<ExecutionState>, 1> stalled;
  absl::Duration next_check = absl::InfiniteDuration();
  {
    const std::scoped_lock lock(mutex_);
    DropFinished();
    const Progress progress = CurrentProgress();
    const bool progressed = std::exchange(last_progress_, progress) != progress;
    for (auto& [state, quiet, overdue_at] : pending_) {
      if (state->failed() || state->finished()) continue;
      // A wait for other processes has its own deadline, and a better error. An
      // execution behind it that is no less patient waits for that decision.
      const bool waits = WaitsForOtherProcesses() &&
                         state->timeout() >= pending_.front().state->timeout();
      if (progressed || waits || !quiet) {
        quiet.emplace(state->timeout());
        overdue_at.reset();
      }
      const absl::Duration interval = CheckInterval(state->timeout());
      next_check = std::min(next_check, interval);
      const absl::Duration elapsed = quiet->Elapsed();
      if (elapsed <= state->timeout()) continue;
      // A margin lets a collective's own deadline speak first.
      if (!overdue_at) overdue_at = elapsed;
      const absl::Duration margin =
          state->uses_collectives()
              ? std::max(interval, std::min(state->timeout() / 2, kWakeUpTime))
              : interval;
      if (elapsed - *overdue_at >= margin &&
          (stalled.empty() || stalled[0] != pending_.front().state)) {
        stalled.push_back(state);
      }
    }
  }
  for (const std::shared_ptr<ExecutionState>& state : stalled) state->Expire();
  return next_check;
}

}  // namespace pardev::internal
