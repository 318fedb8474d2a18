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
#include "absl/time/time.h"
#include "collectives/local_group.h"
#include "collectives/nccl/deadline.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "gpu/event.h"
#include "gpu/launch_counts.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

// Far more calls than any rank's host can run ahead of its GPU.
constexpr size_t kMaxUnconfirmed = 2048;

// Far longer than the news of a death or a failure takes between processes.
constexpr absl::Duration kNoticeTime = absl::Milliseconds(500);

}  // namespace

WorkTracker::WorkTracker(std::vector<std::string> labels)
    : labels_(std::move(labels)),
      ranks_(labels_.size()),
      launch_counts_(std::make_shared<cuda::LaunchCounts>(ranks_.size())) {}

bool WorkTracker::Bind(std::shared_ptr<LocalGroup> group) {
  const std::scoped_lock lock(mutex_);
  if (cause_.failed()) return false;
  group_ = std::move(group);
  return true;
}

absl::Status WorkTracker::Open(int local_rank, cuda::Stream& stream,
                               cuda::Stream::Position position,
                               const Deadline& deadline, Kind kind) {
  PARDEV_ASSIGN_OR_RETURN(const cuda::Signal start, stream.EnsureSignal());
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
  mine.work.push_back(
      {std::move(shared), position, mine.step, deadline, start});
  mine.busy.store(true);
  mine.Remember(mine.work.back());
  return absl::OkStatus();
}

absl::StatusOr<cuda::Signal> WorkTracker::Close(int local_rank,
                                                cuda::Stream& stream) {
  absl::StatusOr<cuda::Signal> end = stream.SignalEnd();
  if (!end.ok()) return Fail(end.status());
  {
    RankState& mine = ranks_[local_rank];
    const std::scoped_lock lock(mine.mutex);
    // Fail may have cleared the work.
    if (!mine.work.empty()) mine.work.back().end = *end;
  }
  PARDEV_RETURN_IF_ERROR(status());
  return end;
}

absl::Status WorkTracker::CheckGpu(int local_rank) {
  RankState& mine = ranks_[local_rank];
  std::unique_lock lock(mine.mutex);
  mine.DropEnded();
  if (mine.work.empty()) return absl::OkStatus();
  const std::shared_ptr<cuda::Stream> stream = mine.work.front().stream;
  lock.unlock();
  const absl::Status status = stream->Query().status();
  return status.ok() ? status : WithContext(status, labels_[local_rank]);
}

bool WorkTracker::HasEarlierWork(int local_rank) {
  RankState& mine = ranks_[local_rank];
  const std::scoped_lock lock(mine.mutex);
  mine.DropEnded();
  return mine.work.size() > 1;
}

void WorkTracker::RankState::DropEnded() {
  while (!work.empty() && work.front().end && work.front().end->IsReached()) {
    ++ended;
    work.pop_front();
  }
  busy.store(!work.empty());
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
  mine.DropEnded();
  if (std::exchange(mine.ended, 0) > 0) ++signs_of_life_;
  if (mine.work.empty()) return;
  Work& oldest = mine.work.front();
  if (!oldest.start.IsReached()) ++signs_of_life_;
  oldest.deadline.NoteProgress(signs_of_life_.load());
  const absl::Status status = oldest.deadline.Check(labels_[local_rank]);
  lock.unlock();
  if (!status.ok()) Fail(status).IgnoreError();
}

absl::Status WorkTracker::Explain(const absl::Status& error) {
  if (!absl::IsUnavailable(error) || cause_.failed()) return error;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<LocalGroup> group = group_;
  lock.unlock();
  if (group == nullptr || group->others() == nullptr) return error;
  explaining_.store(true);
  for (Poller poller; !group->aborted() && poller.Pause(kNoticeTime);) {
  }
  return group->aborted() ? group->status() : error;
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
    state.DropEnded();  // What has ended by now is good.
    for (const Work& work : state.work) work.stream->Fail(error, work.since);
    if (!state.work.empty()) state.aborted_from = state.work.front().step;
    state.work.clear();
    state.busy.store(false);
  }
  failed_.store(true);
  launch_counts_->Abandon();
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
    state.DropEnded();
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
    state.DropEnded();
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
  if (HasUnfinishedWork()) Fail(error).IgnoreError();
}

}  // namespace pardev::internal::nccl
