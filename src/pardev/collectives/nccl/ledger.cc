#include "pardev/collectives/nccl/ledger.h"

#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "pardev/collectives/group.h"
#include "pardev/collectives/nccl/deadline.h"
#include "pardev/cuda/buffer.h"
#include "pardev/cuda/stream.h"
#include "pardev/device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

Ledger::Ledger(std::vector<std::string> labels)
    : labels_(std::move(labels)), accounts_(labels_.size()) {}

bool Ledger::Serve(std::shared_ptr<Group> group) {
  const std::scoped_lock lock(mutex_);
  if (!cause_.ok()) return false;
  group_ = std::move(group);
  return true;
}

absl::Status Ledger::Open(int account, cuda::Stream& stream, const void* output,
                          const Deadline& deadline) {
  Account& mine = accounts_[account];
  std::unique_lock lock(mine.mutex);
  if (failing_.load()) {
    lock.unlock();
    return status();
  }
  std::shared_ptr<cuda::Stream> shared = stream.shared_from_this();
  if (mine.monitored.lock() != shared) {
    stream.AddMonitor(weak_from_this());
    mine.monitored = shared;
  }
  mine.work.push_back({std::move(shared), stream.Advance(), deadline});
  mine.busy.store(true);
  lock.unlock();
  if (output == nullptr) return absl::OkStatus();
  const absl::Status noted = cuda::NoteWrite(stream, output);
  return noted.ok() ? noted : Fail(noted);
}

absl::Status Ledger::Close(int account) {
  const absl::Status recorded = RecordEnd(accounts_[account]);
  return recorded.ok() ? status() : Fail(recorded);
}

absl::Status Ledger::RecordEnd(Account& account) {
  const std::scoped_lock lock(account.mutex);
  if (account.work.empty()) return absl::OkStatus();  // Fail has cleared it.
  if (account.spare_events.empty()) PARDEV_RETURN_IF_ERROR(account.DropEnded());
  Work& work = account.work.back();
  cuda::Event event;
  if (account.spare_events.empty()) {
    PARDEV_ASSIGN_OR_RETURN(event, cuda::Event::Create(work.stream->ordinal()));
  } else {
    event = std::move(account.spare_events.back());
    account.spare_events.pop_back();
  }
  PARDEV_RETURN_IF_ERROR(event.Record(*work.stream));
  work.end = std::move(event);
  return absl::OkStatus();
}

absl::Status Ledger::Account::DropEnded() {
  while (!work.empty() && work.front().end) {
    PARDEV_ASSIGN_OR_RETURN(const bool ended, work.front().end->IsDone());
    if (!ended) break;
    spare_events.push_back(*std::move(work.front().end));
    work.pop_front();
  }
  busy.store(!work.empty());
  return absl::OkStatus();
}

void Ledger::Review(int account) {
  Account& mine = accounts_[account];
  std::unique_lock lock(mine.mutex);
  absl::Status status = mine.DropEnded();
  if (!status.ok()) {
    status = WithContext(status, labels_[account]);
  } else if (!mine.work.empty()) {
    status = mine.work.front().deadline.Check(labels_[account]);
  }
  lock.unlock();
  if (!status.ok()) Fail(status).IgnoreError();
}

absl::Status Ledger::Fail(const absl::Status& error) {
  const std::scoped_lock lock(mutex_);
  if (!cause_.ok()) return cause_;
  cause_ = error;
  failing_.store(true);
  // The group first, so that whoever sees a stream fail finds it aborted.
  if (group_ != nullptr) group_->Abort(error).IgnoreError();
  for (Account& account : accounts_) {
    const std::scoped_lock account_lock(account.mutex);
    account.DropEnded().IgnoreError();  // What has ended by now is good.
    for (const Work& work : account.work) work.stream->Fail(error, work.since);
    account.work.clear();
    account.busy.store(false);
  }
  failed_.store(true);
  for (Account& account : accounts_) account.notifier.NotifyAll();
  return cause_;
}

absl::Status Ledger::status() const {
  if (!failing_.load()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return cause_;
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
