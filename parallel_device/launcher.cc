#include "parallel_device/launcher.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/cuda/replica_stream.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/team.h"
#include "collectives/team_maker.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "device_thread/work_queue.h"
#include "parallel_device/launch.h"
#include "parallel_device/task.h"
#include "parallel_device/tracer.h"
#include "parallel_device/watchdog.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

std::string Launcher::Location() const {
  if (coordinator_ == nullptr) return "";
  return " in " + coordinator_->membership().Describe(
                      coordinator_->membership().index());
}

absl::Status Launcher::Refuse(const absl::Status& error) {
  if (coordinator_ == nullptr || !CheckCaller().ok()) return error;
  const std::scoped_lock lock(mutex_);
  coordinator_->Fail(
      ++launches_,
      WithContext(error, absl::StrCat("could not start", Location())));
  return error;
}

absl::StatusOr<std::shared_ptr<Launch>> Launcher::Start(
    Task& task, const CallOptions& options) {
  return Enqueue(task, options, nullptr, task.is_local());
}

absl::Status Launcher::Run(Task& task, const CallOptions& options) {
  return RunAndWait(task, options, task.is_local());
}

absl::Status Launcher::RunLocally(Task& task) {
  return RunAndWait(task, {}, /*is_local=*/true);
}

absl::Status Launcher::RunAndWait(Task& task, const CallOptions& options,
                                  bool is_local) {
  bool borrowed = false;
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<Launch> launch,
                          Enqueue(task, options, &borrowed, is_local));
  if (borrowed) {
    launch->RunReplica(0);
    PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
    WorkQueue::Of(*threads_[0]).EndBorrow();
  }
  launch->Wait();
  return launch->status();
}

absl::StatusOr<std::shared_ptr<Launch>> Launcher::Enqueue(
    Task& task, const CallOptions& options, bool* borrowed, bool is_local) {
  PARDEV_RETURN_IF_ERROR(CheckCaller());
  const absl::Duration timeout = options.timeout.value_or(timeout_);
  if (options.timeout) {
    const absl::Status status = CheckTimeout(timeout);
    if (!status.ok()) return is_local ? status : Refuse(status);
  }
  const Launch* const parent =
      borrowed != nullptr ? Launch::Current() : nullptr;
  auto launch = std::make_shared<Launch>(*this, task, timeout, parent);
  if (parent != nullptr || options.stop_token.stop_possible()) {
    task.CancelOn(options.stop_token,
                  parent != nullptr ? parent->stop_token() : std::stop_token(),
                  launch);
  }

  std::unique_lock lock(mutex_);
  DropFinished();
  if (pending_.size() >= max_pending_) {
    if (absl::Status refusal = AwaitRoom(lock, *launch); !refusal.ok()) {
      // Finishes the launch, so that no late canceller reaches the task.
      launch->Fail(refusal);
      launch->Wait();
      return is_local ? refusal : Refuse(refusal);
    }
  }
  if (coordinator_ == nullptr) {
    launch->set_number(++launches_);
    if (pending_.empty() && TeamIsHealthy()) launch->Attach(&team_);
  } else if (!is_local) {
    launch->set_number(++launches_);
    launch->JoinRound(*coordinator_);
  }
  pending_.push_back({launch});
  for (int rank = size() - 1; rank >= 0; --rank) {
    if (rank == 0 && borrowed != nullptr && caller_may_help_ &&
        WorkQueue::Of(*threads_[0]).TryBorrow()) {
      *borrowed = true;
    } else {
      WorkQueue::Of(*threads_[rank]).Push([launch](int index) {
        launch->RunReplica(index);
      });
    }
  }
  lock.unlock();
  Watch(timeout);
  return launch;
}

absl::Status Launcher::AwaitRoom(std::unique_lock<std::mutex>& lock,
                                 const Launch& launch) {
  while (pending_.size() >= max_pending_) {
    const std::shared_ptr<Launch> oldest = pending_.front().launch;
    const Progress before = CurrentProgress();
    lock.unlock();
    const bool finished = oldest->Wait(launch.timeout(), launch.stop_token());
    PARDEV_RETURN_IF_ERROR(launch.status());
    lock.lock();
    DropFinished();
    if (!finished && CurrentProgress() == before) {
      lock.unlock();
      return absl::DeadlineExceededError(absl::StrCat(
          launch.task().name(), " could not start within ",
          absl::FormatDuration(launch.timeout()), ": max_pending is ",
          max_pending_, ", and the oldest execution is ", oldest->Whereabouts(),
          "; cancel that one, or raise max_pending"));
    }
  }
  return absl::OkStatus();
}

void Launcher::AwaitTurn(Launch& launch) {
  Team retired;  // Outlives the lock, since its end may wait for GPUs.
  std::unique_lock lock(mutex_);
  while (!launch.attached()) {
    DropFinished();
    const std::shared_ptr<Launch> oldest = pending_.front().launch;
    if (oldest.get() == &launch && coordinator_ != nullptr) {
      lock.unlock();
      AttachInRound(launch);
      return;
    }
    if (oldest.get() == &launch) {
      if (!TeamIsHealthy()) {
        retired = std::exchange(team_, team_maker_->MakeTeam(timeout_));
      }
      launch.Attach(&team_);
      return;
    }
    lock.unlock();
    // The watchdog is this wait's deadline.
    if (!oldest->Wait(absl::InfiniteDuration(), launch.stop_token())) return;
    lock.lock();
  }
}

// Attaches the oldest launch of a device that spans processes, or fails it.
void Launcher::AttachInRound(Launch& launch) {
  Team retired;  // Outlives the locks.
  const std::scoped_lock round_lock(round_mutex_);
  if (launch.attached() || launch.failed()) return;
  coordinator_->Begin(launch.number(), launch.task().name(), launch.timeout());
  const absl::StatusOr<bool> reconnected =
      CatchExceptions([&] { return team_maker_->Reconnect(launch.timeout()); });
  if (!reconnected.ok()) {
    launch.FailFromJob(reconnected.status());
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (*reconnected || !TeamIsHealthy()) {
    retired = std::exchange(team_, team_maker_->MakeTeam(timeout_));
  }
  coordinator_->Bind(team_.group, team_.endpoints[0]->collectives());
  launch.Attach(&team_);
}

absl::Status Launcher::EndRound() {
  PARDEV_RETURN_IF_ERROR(team_maker_->EndRound(team_));
  return coordinator_->Commit();
}

void Launcher::CancelAll() {
  if (fork_guard_.forked()) return;
  const std::vector<std::shared_ptr<Launch>> launches = PendingLaunches();
  // Newest first, so that none starts when the one before it gives way.
  std::for_each(launches.rbegin(), launches.rend(),
                [](const auto& launch) { launch->Cancel(); });
}

absl::Status Launcher::Drain() {
  PARDEV_RETURN_IF_ERROR(CheckCaller());
  const std::stop_token stop = Launch::CurrentStopToken();
  for (const std::shared_ptr<Launch>& launch : PendingLaunches()) {
    // The watchdog stops a stalled launch, but its work may ignore that.
    for (bool stopped = launch->failed();
         !launch->Wait(launch->timeout(), stop); stopped = launch->failed()) {
      if (stop.stop_requested()) {
        return absl::CancelledError(
            "the execution that waits was asked to stop");
      }
      if (!stopped) continue;
      return absl::DeadlineExceededError(
          absl::StrCat("an execution that was asked to stop is still ",
                       launch->Whereabouts(), " after ",
                       absl::FormatDuration(launch->timeout()),
                       "; make long work poll its stop token"));
    }
  }
  return absl::OkStatus();
}

absl::Status Launcher::CheckCaller() const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  return Launch::CheckCallerIsOutside(this);
}

void Launcher::DropFinished() {
  while (!pending_.empty() && pending_.front().launch->finished()) {
    pending_.pop_front();
  }
}

bool Launcher::TeamIsHealthy() const {
  return team_.group != nullptr && !team_.group->aborted();
}

std::vector<std::shared_ptr<Launch>> Launcher::PendingLaunches() {
  const std::scoped_lock lock(mutex_);
  DropFinished();
  std::vector<std::shared_ptr<Launch>> launches;
  launches.reserve(pending_.size());
  for (const Pending& pending : pending_) launches.push_back(pending.launch);
  return launches;
}

}  // namespace pardev::internal
