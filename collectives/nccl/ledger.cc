#include "collectives/nccl/ledger.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/group.h"
#include "collectives/nccl/deadline.h"
#include "device_thread/errors.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

// Far more calls than any rank's host can run ahead of its GPU.
constexpr size_t kMaxUnconfirmed = 2048;

}  // namespace

Ledger::Ledger(std::vector<std::string> labels)
    : labels_(std::move(labels)), accounts_(labels_.size()) {}

bool Ledger::Serve(std::shared_ptr<Group> group) {
  const std::scoped_lock lock(mutex_);
  if (cause_.failed()) return false;
  group_ = std::move(group);
  return true;
}

absl::Status Ledger::Open(int account, cuda::Stream& stream,
                          cuda::Stream::Position position,
                          const Deadline& deadline, Kind kind) {
  Account& mine = accounts_[account];
  std::unique_lock lock(mine.mutex);
  if (cause_.failed()) {
    lock.unlock();
    return status();
  }
  std::shared_ptr<cuda::Stream> shared = stream.shared_from_this();
  if (mine.monitored.lock() != shared) {
    stream.AddMonitor(weak_from_this());
    mine.monitored = shared;
  }
  mine.step = (mine.step | 1) + (kind == Kind::kCollective ? 1 : 0);
  mine.work.push_back({std::move(shared), position, mine.step, deadline});
  mine.busy.store(true);
  mine.Remember(mine.work.back());
  return absl::OkStatus();
}

// Here and in Close, Fail may have cleared the work.
void Ledger::NoteStart(int account, cuda::Mark start) {
  Account& mine = accounts_[account];
  const std::scoped_lock lock(mine.mutex);
  if (mine.work.empty() || mine.work.back().start != nullptr) return;
  mine.work.back().start = std::move(start);
}

absl::StatusOr<cuda::Mark> Ledger::Close(int account, cuda::Stream& stream) {
  absl::StatusOr<cuda::Mark> end = stream.MarkEnd();
  if (!end.ok()) return Fail(end.status());
  {
    Account& mine = accounts_[account];
    const std::scoped_lock lock(mine.mutex);
    if (!mine.work.empty()) {
      mine.work.back().end = *end;
      // The account's thread has not heard of work that needed no NCCL.
      if (mine.work.back().start == nullptr) mine.notifier.NotifyAll();
    }
  }
  PARDEV_RETURN_IF_ERROR(status());
  return end;
}

absl::Status Ledger::Account::DropEnded() {
  while (!work.empty() && work.front().end) {
    PARDEV_ASSIGN_OR_RETURN(const bool done, work.front().end->IsDone());
    if (!done) break;
    ++ended;
    work.pop_front();
  }
  busy.store(!work.empty());
  return absl::OkStatus();
}

void Ledger::Account::Remember(const Work& newest) {
  for (auto old = unconfirmed.rbegin();
       old != unconfirmed.rend() && old->step == newest.step; ++old) {
    if (old->stream.lock() == newest.stream) return;
  }
  if (unconfirmed.size() == kMaxUnconfirmed) unconfirmed.pop_front();
  unconfirmed.push_back({newest.stream, newest.since, newest.step});
}

void Ledger::Review(int account) {
  Account& mine = accounts_[account];
  std::unique_lock lock(mine.mutex);
  absl::Status status = mine.DropEnded();
  if (std::exchange(mine.ended, 0) > 0) ++signs_of_life_;
  if (!status.ok()) {
    status = WithContext(status, labels_[account]);
  } else if (!mine.work.empty()) {
    Work& oldest = mine.work.front();
    if (oldest.start != nullptr && !oldest.start->IsDone().value_or(true)) {
      ++signs_of_life_;
    }
    oldest.deadline.NoteProgress(signs_of_life_.load());
    status = oldest.deadline.Check(labels_[account]);
  }
  lock.unlock();
  if (!status.ok()) Fail(status).IgnoreError();
}

absl::Status Ledger::Fail(const absl::Status& error) {
  const std::scoped_lock lock(mutex_);
  // The streams have been given the first, so not even CANCELLED gives way.
  if (cause_.failed()) return cause_.status();
  cause_.Record(error).IgnoreError();
  // The group first, so that whoever sees a stream fail finds it aborted.
  if (group_ != nullptr) group_->Abort(error).IgnoreError();
  for (Account& account : accounts_) {
    const std::scoped_lock account_lock(account.mutex);
    account.DropEnded().IgnoreError();  // What has ended by now is good.
    for (const Work& work : account.work) work.stream->Fail(error, work.since);
    if (!account.work.empty()) account.aborted_from = account.work.front().step;
    account.work.clear();
    account.busy.store(false);
  }
  failed_.store(true);
  for (Account& account : accounts_) account.notifier.NotifyAll();
  return error;
}

Ledger::Step Ledger::FirstUnfinished() {
  Step first = kNoStep;
  for (Account& account : accounts_) {
    const std::scoped_lock lock(account.mutex);
    account.DropEnded().IgnoreError();
    first = std::min(first, account.work.empty() ? account.aborted_from
                                                 : account.work.front().step);
  }
  return first;
}

void Ledger::FailFrom(Step step, const absl::Status& error) {
  const absl::Status cause = Fail(error);
  for (Account& account : accounts_) {
    const std::scoped_lock lock(account.mutex);
    for (const Trace& trace : account.unconfirmed) {
      const std::shared_ptr<cuda::Stream> stream = trace.stream.lock();
      // A stream that has recovered from this very failure stays recovered.
      if (trace.step >= step && stream != nullptr &&
          stream->StatusAt(trace.since).ok()) {
        stream->Fail(cause, trace.since);
      }
    }
    account.unconfirmed.clear();
  }
}

void Ledger::Confirm() {
  for (Account& account : accounts_) {
    const std::scoped_lock lock(account.mutex);
    account.unconfirmed.clear();
  }
}

bool Ledger::IsSettled() {
  for (Account& account : accounts_) {
    if (!account.busy.load()) continue;
    const std::scoped_lock lock(account.mutex);
    // The work of a team that was asked to stop is the oldest or the newest.
    if (!account.work.empty() &&
        (account.work.front().deadline.IsAskedToStop() ||
         account.work.back().deadline.IsAskedToStop())) {
      return false;
    }
  }
  return !cause_.failed() || failed_.load();
}

void Ledger::OnTimeout(const absl::Status& error) {
  for (Account& account : accounts_) {
    std::unique_lock lock(account.mutex);
    account.DropEnded().IgnoreError();
    if (account.work.empty()) continue;
    lock.unlock();
    Fail(error).IgnoreError();
    return;
  }
}

}  // namespace pardev::internal::nccl
