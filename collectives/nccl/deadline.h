#ifndef PARDEV_COLLECTIVES_NCCL_DEADLINE_H_
#define PARDEV_COLLECTIVES_NCCL_DEADLINE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "collectives/local_group.h"
#include "device_thread/stopwatch.h"

namespace pardev::internal::nccl {

// Says when one wait must end. Its time runs from the first Check.
class Deadline {
 public:
  // For a wait for the peers, which ends as soon as `group`, if not null, is
  // aborted. `activity` must be a literal.
  static Deadline ForPeers(std::shared_ptr<LocalGroup> group,
                           absl::Duration timeout, absl::string_view activity) {
    return {std::move(group), timeout, activity, /*grace=*/std::nullopt};
  }

  // For a call that the ranks have agreed on. Stopping it costs its results and
  // the communicator, so it outlives an abort of `group`. A cancellation, a
  // timeout or a lost process leaves it a grace, longer for a larger call.
  static Deadline ForWork(std::shared_ptr<LocalGroup> group,
                          absl::Duration timeout, const Call& call);

  // Whether the work has only its grace left.
  bool IsAskedToStop() const;

  // Starts the grace anew if `signs_of_life` has changed since the last call.
  void NoteProgress(uint64_t signs_of_life);

  // OK while the wait of the rank called `label` may go on.
  absl::Status Check(absl::string_view label);

 private:
  Deadline(std::shared_ptr<LocalGroup> group, absl::Duration timeout,
           absl::string_view activity, std::optional<absl::Duration> grace)
      : group_(std::move(group)),
        timeout_(timeout),
        activity_(activity),
        grace_(grace) {}

  std::shared_ptr<LocalGroup> group_;
  absl::Duration timeout_;
  absl::string_view activity_;
  std::optional<absl::Duration> grace_;
  uint64_t signs_of_life_ = 0;
  Stopwatch waited_;
  Stopwatch since_asked_to_stop_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_DEADLINE_H_
