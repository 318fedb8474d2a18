#include "collectives/group.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/other_processes.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/cpus.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

Group::Group(std::vector<std::string> names)
    : roster_(std::move(names)),
      rendezvous_(roster_.size()),
      mailboxes_(roster_),
      may_spin_(roster_.size() <= UsableCpuCount()),
      global_size_(roster_.size()) {}

Group::Group(std::vector<std::string> names, const Place& place,
             std::unique_ptr<OtherProcesses> others)
    : roster_(std::move(names), place.first_rank),
      rendezvous_(roster_.size()),
      mailboxes_(roster_),
      may_spin_(place.may_spin),
      global_size_(place.global_size),
      others_(std::move(others)) {}

absl::Status Group::Abort(const absl::Status& cause) {
  absl::Status result = AbortLocally(cause);
  if (others_ != nullptr && !fork_guard_.forked()) {
    // If the others cannot be told, they time out.
    CatchExceptions([&] {
      others_->OnAbort(*this, result);
      return absl::OkStatus();
    }).IgnoreError();
  }
  return result;
}

absl::Status Group::AbortLocally(const absl::Status& cause) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  absl::Status result = cause_.Record(cause);
  if (closed_.load()) return result;
  // Several threads may do this, so that the slots are closed when any returns.
  rendezvous_.Close();
  closed_.store(true);
  arrivals_.NotifyAll();
  mailboxes_.NotifyUnmatched();
  return result;
}

void Group::Leave(int rank, uint64_t round) {
  roster_.Leave(rank, round);
  arrivals_.NotifyAll();
  mailboxes_.NotifyUnmatched();
}

absl::Status Group::Cause() const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  return cause_.status();
}

}  // namespace pardev::internal
