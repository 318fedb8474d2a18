#include "collectives/local_group.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "collectives/remote_peers.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

LocalGroup::LocalGroup(std::vector<std::string> names)
    : rank_table_(std::move(names)),
      rendezvous_(rank_table_.size()),
      mailboxes_(rank_table_),
      may_spin_(true),
      global_size_(rank_table_.size()) {
  relatives_->groups.push_back(this);
}

LocalGroup::LocalGroup(std::vector<std::string> names, const Place& place,
                       std::unique_ptr<RemotePeers> others)
    : rank_table_(std::move(names), place.first_rank),
      rendezvous_(rank_table_.size()),
      mailboxes_(rank_table_),
      may_spin_(place.may_spin),
      global_size_(place.global_size),
      others_(std::move(others)) {
  relatives_->groups.push_back(this);
}

LocalGroup::~LocalGroup() {
  if (fork_guard_.forked()) return;
  const std::scoped_lock lock(relatives_->mutex);
  std::erase(relatives_->groups, this);
}

void LocalGroup::RelateTo(LocalGroup& parent) {
  const std::scoped_lock lock(parent.relatives_->mutex);
  parent.relatives_->groups.push_back(this);
  relatives_ = parent.relatives_;
  if (parent.aborted()) AbortAlone(parent.status()).IgnoreError();
}

bool LocalGroup::has_relatives() const {
  const std::scoped_lock lock(relatives_->mutex);
  return relatives_->groups.size() > 1;
}

uint64_t LocalGroup::CallsEntered() const {
  const std::scoped_lock lock(relatives_->mutex);
  uint64_t calls = 0;
  for (const LocalGroup* group : relatives_->groups) {
    calls += group->rank_table_.CallsEntered();
  }
  return calls;
}

bool LocalGroup::WaitsForOtherProcesses() const {
  const std::scoped_lock lock(relatives_->mutex);
  return std::ranges::any_of(relatives_->groups, [](const LocalGroup* group) {
    return group->others_ != nullptr && group->others_->is_waiting();
  });
}

absl::Status LocalGroup::Abort(const absl::Status& cause) {
  absl::Status result = AbortLocally(cause);
  if (!fork_guard_.forked()) {
    // If the others cannot be told, they time out.
    CatchExceptions([&] {
      TellOtherProcesses(result);
      return absl::OkStatus();
    }).IgnoreError();
  }
  return result;
}

void LocalGroup::PassOnAbort() {
  if (others_ == nullptr || fork_guard_.forked()) return;
  std::unique_lock lock(relatives_->mutex);  // Lets an abort reach this group.
  lock.unlock();
  if (aborted()) Abort(Cause()).IgnoreError();
}

void LocalGroup::TellOtherProcesses(const absl::Status& cause) {
  // They are told, and perhaps destroyed, without the mutex: both take a
  // transport's lock, under which AbortLocally is called.
  absl::InlinedVector<std::weak_ptr<LocalGroup>, 4> groups;
  {
    const std::scoped_lock lock(relatives_->mutex);
    for (LocalGroup* group : relatives_->groups) {
      if (group->others_ != nullptr) groups.push_back(group->weak_from_this());
    }
  }
  for (const std::weak_ptr<LocalGroup>& relative : groups) {
    if (const auto group = relative.lock())
      group->others_->OnAbort(*group, cause);
  }
}

absl::Status LocalGroup::AbortLocally(const absl::Status& cause) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  const std::scoped_lock lock(relatives_->mutex);
  absl::Status result = AbortAlone(cause);
  for (LocalGroup* group : relatives_->groups) {
    if (group != this) group->AbortAlone(result).IgnoreError();
  }
  return result;
}

// Needs the relatives' mutex.
absl::Status LocalGroup::AbortAlone(const absl::Status& cause) {
  absl::Status result = cause_.Record(cause);
  if (std::exchange(closed_, true)) return result;
  rendezvous_.Close();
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
