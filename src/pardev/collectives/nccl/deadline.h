#ifndef PARDEV_COLLECTIVES_NCCL_DEADLINE_H_
#define PARDEV_COLLECTIVES_NCCL_DEADLINE_H_

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "pardev/collectives/call.h"
#include "pardev/collectives/group.h"
#include "pardev/device_thread/notifier.h"

namespace pardev::internal::nccl {

// How long work that all ranks have agreed on may go on once asked to stop.
// Stopping it costs its results and the communicator.
inline constexpr absl::Duration kGrace = absl::Seconds(1);

// Says when one wait must end. Its time runs from the first Check.
class Deadline {
 public:
  // For a wait for the peers, which ends as soon as `group`, if not null, is
  // aborted. `activity` must be a literal.
  static Deadline ForPeers(std::shared_ptr<Group> group, absl::Duration timeout,
                           absl::string_view activity) {
    return {std::move(group), timeout, activity, /*agreed=*/false};
  }

  // For a call that the ranks have agreed on. It outlives an abort of `group`,
  // but a cancellation or a timeout there leaves it only kGrace.
  static Deadline ForWork(std::shared_ptr<Group> group, absl::Duration timeout,
                          CallKind kind) {
    return {std::move(group), timeout, CallKindName(kind), /*agreed=*/true};
  }

  // OK while the wait of the rank called `label` may go on.
  absl::Status Check(absl::string_view label);

 private:
  Deadline(std::shared_ptr<Group> group, absl::Duration timeout,
           absl::string_view activity, bool agreed)
      : group_(std::move(group)),
        timeout_(timeout),
        activity_(activity),
        agreed_(agreed) {}

  std::shared_ptr<Group> group_;
  absl::Duration timeout_;
  absl::string_view activity_;
  bool agreed_;
  std::optional<Clock::time_point> started_;
  std::optional<Clock::time_point> asked_to_stop_;
};

inline constexpr absl::Duration kPollInterval = absl::Milliseconds(1);

// Blocks until `done()`: spins briefly, then takes ever longer naps.
template <typename Done>
void PollUntil(Done done) {
  Backoff backoff(absl::InfiniteDuration(), /*may_spin=*/true);
  absl::Duration nap = absl::Microseconds(10);
  while (!done()) {
    if (backoff.Spin()) continue;
    absl::SleepFor(nap);
    nap = std::min(2 * nap, kPollInterval);
  }
}

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_DEADLINE_H_
