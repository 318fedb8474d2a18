#include "collectives/local_group.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/remote_peers.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/cpus.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

LocalGroup::LocalGroup(std::vector<std::string> names)
    : rank_table_(std::move(names)),
      rendezvous_(rank_table_.size()),
      mailboxes_(rank_table_),
      may_spin_(rank_table_.size() <= UsableCpuCount()),
      global_size_(rank_table_.size()) {}

LocalGroup::LocalGroup(std::vector<std::string> names, const Place& place,
                       std::unique_ptr<RemotePeers> others)
    : rank_table_(std::move(names), place.first_rank),
      rendezvous_(rank_table_.size()),
      mailboxes_(rank_table_),
      may_spin_(place.may_spin),
      global_size_(place.global_size),
      others_(std::move(others)) {}

absl::Status LocalGroup::Abort(const absl::Status& cause) {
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

absl::Status LocalGroup::AbortLocally(const absl::Status& cause) {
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

void LocalGroup::Leave(int rank, uint64_t round) {
  rank_table_.Leave(rank, round);
  arrivals_.NotifyAll();
  mailboxes_.NotifyUnmatched();
}

absl::Status LocalGroup::Cause() const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  return cause_.status();
}

}  // namespace pardev::internal
