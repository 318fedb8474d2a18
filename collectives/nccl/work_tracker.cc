#include "collectives/nccl/work_tracker.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/local_group.h"
#include "collectives/nccl/deadline.h"
#include "device_thread/errors.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

// Far more calls than any rank's host can run ahead of its GPU.
constexpr size_t kMaxUnconfirmed = 2048;

}  // namespace

WorkTracker::WorkTracker(std::vector<std::string> labels)
    : labels_(std::move(labels)), ranks_(labels_.size()) {}

bool WorkTracker::Bind(std::shared_ptr<LocalGroup> group) {
  const std::scoped_lock lock(mutex_);
  if (cause_.failed()) return false;
  group_ = std::move(group);
  return true;
}

absl::Status WorkTracker::Open(int local_rank, cuda::Stream& stream,
                               cuda::Stream::Position position,
                               const Deadline& deadline, Kind kind) {
  RankState& mine = ranks_[local_rank];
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
void WorkTracker::RecordStart(int local_rank, cuda::Mark start) {
  RankState& mine = ranks_[local_rank];
  const std::scoped_lock lock(mine.mutex);
  if (mine.work.empty() || mine.work.back().start != nullptr) return;
  mine.work.back().start = std::move(start);
}

absl::StatusOr<cuda::Mark> WorkTracker::Close(int local_rank,
                                              cuda::Stream& stream) {
  absl::StatusOr<cuda::Mark> end = stream.MarkEnd();
  if (!end.ok()) return Fail(end.status());
  {
    RankState& mine = ranks_[local_rank];
    const std::scoped_lock lock(mine.mutex);
    if (!mine.work.empty()) {
      mine.work.back().end = *end;
      // The rank's thread has not heard of work that needed no NCCL.
      if (mine.work.back().start == nullptr) mine.notifier.NotifyAll();
    }
  }
  PARDEV_RETURN_IF_ERROR(status());
  return end;
}

absl::Status WorkTracker::RankState::DropEnded() {
  while (!work.empty() && work.front().end) {
    PARDEV_ASSIGN_OR_RETURN(const bool done, work.front().end->IsDone());
    if (!done) break;
    ++ended;
    work.pop_front();
  }
  busy.store(!work.empty());
  return absl::OkStatus();
}

void WorkTracker::RankState::Remember(const Work& newest) {
  for (auto old = unconfirmed.rbegin();
       old != unconfirmed.rend() && old->step == newest.step; ++old) {
    if (old->stream.lock() == newest.stream) return;
  }
  if (unconfirmed.size() == kMaxUnconfirmed) unconfirmed.pop_front();
  unconfirmed.push_back({newest.stream, newest.since, newest.step});
}

void WorkTracker::Review(int local_rank) {
  RankState& mine = ranks_[local_rank];
  std::unique_lock lock(mine.mutex);
  absl::Status status = mine.DropEnded();
  if (std::exchange(mine.ended, 0) > 0) ++signs_of_life_;
  if (!status.ok()) {
    status = WithContext(status, labels_[local_rank]);
  } else if (!mine.work.empty()) {
    Work& oldest = mine.work.front();
    if (oldest.start != nullptr && !oldest.start->IsDone().value_or(true)) {
      ++signs_of_life_;
    }
    oldest.deadline.NoteProgress(signs_of_life_.load());
    status = oldest.deadline.Check(labels_[local_rank]);
  }
  lock.unlock();
  if (!status.ok()) Fail(status).IgnoreError();
}

absl::Status WorkTracker::Fail(const absl::Status& error) {
  const std::scoped_lock lock(mutex_);
  // The streams have been given the first, so not even CANCELLED gives way.
  if (cause_.failed()) return cause_.status();
  cause_.Record(error).IgnoreError();
  // The group first, so that whoever sees a stream fail finds it aborted.
  if (group_ != nullptr) group_->Abort(error).IgnoreError();
  for (RankState& state : ranks_) {
    const std::scoped_lock rank_lock(state.mutex);
    state.DropEnded().IgnoreError();  // What has ended by now is good.
    for (const Work& work : state.work) work.stream->Fail(error, work.since);
    if (!state.work.empty()) state.aborted_from = state.work.front().step;
    state.work.clear();
    state.busy.store(false);
  }
  failed_.store(true);
  for (RankState& state : ranks_) state.notifier.NotifyAll();
  return error;
}

absl::Status WorkTracker::status() const {
  if (!cause_.failed()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return cause_.status();
}

WorkTracker::Step WorkTracker::FirstUnfinished() {
  Step first = kNoStep;
  for (RankState& state : ranks_) {
    const std::scoped_lock lock(state.mutex);
    state.DropEnded().IgnoreError();
    first = std::min(first, state.work.empty() ? state.aborted_from
                                               : state.work.front().step);
  }
  return first;
}

void WorkTracker::FailFrom(Step step, const absl::Status& error) {
  const absl::Status cause = Fail(error);
  for (RankState& state : ranks_) {
    const std::scoped_lock lock(state.mutex);
    for (const Trace& trace : state.unconfirmed) {
      const std::shared_ptr<cuda::Stream> stream = trace.stream.lock();
      // A stream that has recovered from this very failure stays recovered.
      if (trace.step >= step && stream != nullptr &&
          stream->StatusAt(trace.since).ok()) {
        stream->Fail(cause, trace.since);
      }
    }
    state.unconfirmed.clear();
  }
}

void WorkTracker::Confirm() {
  for (RankState& state : ranks_) {
    const std::scoped_lock lock(state.mutex);
    state.unconfirmed.clear();
  }
}

bool WorkTracker::IsSettled() {
  for (RankState& state : ranks_) {
    if (!state.busy.load()) continue;
    const std::scoped_lock lock(state.mutex);
    // The work of a communicator set that was asked to stop is the oldest or
    // the newest.
    if (!state.work.empty() && (state.work.front().deadline.IsAskedToStop() ||
                                state.work.back().deadline.IsAskedToStop())) {
      return false;
    }
  }
  return !cause_.failed() || failed_.load();
}

void WorkTracker::OnTimeout(const absl::Status& error) {
  for (RankState& state : ranks_) {
    std::unique_lock lock(state.mutex);
    state.DropEnded().IgnoreError();
    if (state.work.empty()) continue;
    lock.unlock();
    Fail(error).IgnoreError();
    return;
  }
}

}  // namespace pardev::internal::nccl
