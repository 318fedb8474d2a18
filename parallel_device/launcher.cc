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
#include "collectives/communicator_factory.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/replica_stream.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "device_thread/work_queue.h"
#include "parallel_device/execution_state.h"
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
      ++executions_,
      WithContext(error, absl::StrCat("could not start", Location())));
  return error;
}

absl::StatusOr<std::shared_ptr<ExecutionState>> Launcher::Start(
    Task& task, const CallOptions& options) {
  return Enqueue(task, options, nullptr, task.is_local());
}

absl::Status Launcher::Run(Task& task, const CallOptions& options) {
  return RunAndWait(task, options, task.is_local());
}

void Launcher::Help(const ExecutionState& state) {
  // A replica of another device must stay free to pass on a stop request.
  if (caller_may_help_ && state.task().is_op() &&
      ExecutionState::Current() == nullptr) {
    WorkQueue::Of(*threads_[0]).TryRun(state.first_closure());
  }
}

absl::Status Launcher::RunLocally(Task& task) {
  return RunAndWait(task, {}, /*is_local=*/true);
}

absl::Status Launcher::RunAndWait(Task& task, const CallOptions& options,
                                  bool is_local) {
  bool borrowed = false;
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<ExecutionState> state,
                          Enqueue(task, options, &borrowed, is_local));
  if (borrowed) {
    state->RunReplica(0);
    PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
    WorkQueue::Of(*threads_[0]).EndBorrow();
  }
  state->Wait();
  return state->status();
}

absl::StatusOr<std::shared_ptr<ExecutionState>> Launcher::Enqueue(
    Task& task, const CallOptions& options, bool* borrowed, bool is_local) {
  PARDEV_RETURN_IF_ERROR(CheckCaller());
  const absl::Duration timeout = options.timeout.value_or(timeout_);
  if (options.timeout) {
    const absl::Status status = CheckTimeout(timeout);
    if (!status.ok()) return is_local ? status : Refuse(status);
  }
  const ExecutionState* const parent =
      borrowed != nullptr ? ExecutionState::Current() : nullptr;
  auto state = std::make_shared<ExecutionState>(*this, task, timeout, parent);
  if (parent != nullptr || options.stop_token.stop_possible()) {
    task.CancelOn(options.stop_token,
                  parent != nullptr ? parent->stop_token() : std::stop_token(),
                  state);
  }

  std::unique_lock lock(mutex_);
  DropFinished();
  if (pending_.size() >= max_pending_) {
    if (absl::Status refusal = AwaitRoom(lock, *state); !refusal.ok()) {
      // Finishes the execution, so that no late canceller reaches the task.
      state->Fail(refusal);
      state->Wait();
      return is_local ? refusal : Refuse(refusal);
    }
  }
  if (coordinator_ == nullptr) {
    state->set_number(++executions_);
    if (pending_.empty() && CommunicatorsAreHealthy()) state->Attach(&comms_);
  } else if (!is_local) {
    state->set_number(++executions_);
    state->JoinRound(*coordinator_);
  }
  pending_.push_back({state});
  state->set_first_closure(WorkQueue::Of(*threads_[0]).started() + 1);
  for (int rank = size() - 1; rank >= 0; --rank) {
    if (rank == 0 && borrowed != nullptr && caller_may_help_ &&
        WorkQueue::Of(*threads_[0]).TryBorrow()) {
      *borrowed = true;
    } else {
      WorkQueue::Of(*threads_[rank]).Push([state](int index) {
        state->RunReplica(index);
      });
    }
  }
  lock.unlock();
  Watch(timeout);
  return state;
}

absl::Status Launcher::AwaitRoom(std::unique_lock<std::mutex>& lock,
                                 const ExecutionState& state) {
  while (pending_.size() >= max_pending_) {
    const std::shared_ptr<ExecutionState> oldest = pending_.front().state;
    const Progress before = CurrentProgress();
    lock.unlock();
    const bool finished = oldest->Wait(state.timeout(), state.stop_token());
    PARDEV_RETURN_IF_ERROR(state.status());
    lock.lock();
    DropFinished();
    if (!finished && CurrentProgress() == before) {
      lock.unlock();
      return absl::DeadlineExceededError(absl::StrCat(
          state.task().name(), " could not start within ",
          absl::FormatDuration(state.timeout()), ": max_pending is ",
          max_pending_, ", and the oldest execution is ",
          oldest->DescribeWait(), "; cancel that one, or raise max_pending"));
    }
  }
  return absl::OkStatus();
}

void Launcher::AwaitAttached(ExecutionState& state) {
  // Outlives the lock, since its end may wait for GPUs.
  CommunicatorSet retired;
  std::unique_lock lock(mutex_);
  while (!state.attached()) {
    DropFinished();
    const std::shared_ptr<ExecutionState> oldest = pending_.front().state;
    if (oldest.get() == &state && coordinator_ != nullptr) {
      lock.unlock();
      AttachInRound(state);
      return;
    }
    if (oldest.get() == &state) {
      if (!CommunicatorsAreHealthy()) {
        retired = std::exchange(comms_, factory_->MakeSet(timeout_));
      }
      state.Attach(&comms_);
      return;
    }
    lock.unlock();
    // The watchdog is this wait's deadline.
    if (!oldest->Wait(absl::InfiniteDuration(), state.stop_token())) return;
    lock.lock();
  }
}

// Attaches the oldest execution of a device that spans processes, or fails it.
void Launcher::AttachInRound(ExecutionState& state) {
  CommunicatorSet retired;  // Outlives the locks.
  const std::scoped_lock round_lock(round_mutex_);
  if (state.attached() || state.failed()) return;
  coordinator_->Begin(state.number(), state.task().name(), state.timeout());
  const absl::StatusOr<bool> reconnected =
      CatchExceptions([&] { return factory_->Reconnect(state.timeout()); });
  if (!reconnected.ok()) {
    state.FailFromCoordinator(reconnected.status());
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (*reconnected || !CommunicatorsAreHealthy()) {
    retired = std::exchange(comms_, factory_->MakeSet(timeout_));
  }
  coordinator_->Bind(comms_.group, comms_.endpoints[0]->collectives());
  state.Attach(&comms_);
}

absl::Status Launcher::EndRound() {
  PARDEV_RETURN_IF_ERROR(factory_->EndRound(comms_));
  return coordinator_->Commit();
}

void Launcher::CancelAll() {
  if (fork_guard_.forked()) return;
  const std::vector<std::shared_ptr<ExecutionState>> executions =
      PendingExecutions();
  // Newest first, so that none starts when the one before it gives way.
  std::for_each(executions.rbegin(), executions.rend(),
                [](const auto& state) { state->Cancel(); });
}

absl::Status Launcher::Drain() {
  PARDEV_RETURN_IF_ERROR(CheckCaller());
  const std::stop_token stop = ExecutionState::CurrentStopToken();
  for (const std::shared_ptr<ExecutionState>& state : PendingExecutions()) {
    // The watchdog stops a stalled execution, but its work may ignore that.
    for (bool stopped = state->failed(); !state->Wait(state->timeout(), stop);
         stopped = state->failed()) {
      if (stop.stop_requested()) {
        return absl::CancelledError(
            "the execution that waits was asked to stop");
      }
      if (!stopped) continue;
      return absl::DeadlineExceededError(
          absl::StrCat("an execution that was asked to stop is still ",
                       state->DescribeWait(), " after ",
                       absl::FormatDuration(state->timeout()),
                       "; make long work poll its stop token"));
    }
  }
  return absl::OkStatus();
}

absl::Status Launcher::CheckCaller() const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  return ExecutionState::CheckCallerIsOutside(this);
}

void Launcher::DropFinished() {
  while (!pending_.empty() && pending_.front().state->finished()) {
    pending_.pop_front();
  }
}

bool Launcher::CommunicatorsAreHealthy() const {
  return comms_.group != nullptr && !comms_.group->aborted();
}

std::vector<std::shared_ptr<ExecutionState>> Launcher::PendingExecutions() {
  const std::scoped_lock lock(mutex_);
  DropFinished();
  std::vector<std::shared_ptr<ExecutionState>> executions;
  executions.reserve(pending_.size());
  for (const Pending& pending : pending_) executions.push_back(pending.state);
  return executions;
}

}  // namespace pardev::internal
