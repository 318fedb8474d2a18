#include "pardev/parallel_device/execution.h"

#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/fork_guard.h"
#include "parallel_device/execution_state.h"
#include "parallel_device/launcher.h"
#include "parallel_device/task.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

Execution::Execution(absl::Status refusal) : refusal_(std::move(refusal)) {}

Execution::Execution(std::unique_ptr<internal::Task> task,
                     std::shared_ptr<internal::ExecutionState> state)
    : task_(std::move(task)), state_(std::move(state)) {}

Execution::Execution(Execution&& other) noexcept
    : task_(std::move(other.task_)),
      state_(std::move(other.state_)),
      refusal_(std::exchange(other.refusal_, absl::OkStatus())) {}

Execution& Execution::operator=(Execution&& other) noexcept {
  Execution incoming(std::move(other));
  std::swap(task_, incoming.task_);
  std::swap(state_, incoming.state_);
  std::swap(refusal_, incoming.refusal_);
  return *this;
}

Execution::~Execution() {
  if (task_ == nullptr) return;
  state_->Cancel();
  if (state_->fork_guard().forked() || state_->IsAncestorOfCaller()) {
    internal::Abandon(std::move(task_));  // Waiting would never end.
  } else {
    state_->Wait();
  }
}

absl::StatusOr<Tensors> Execution::Join() {
  if (task_ == nullptr) {
    if (!refusal_.ok()) return std::exchange(refusal_, absl::OkStatus());
    return absl::FailedPreconditionError(
        "this execution has been joined already, or moved from");
  }
  PARDEV_RETURN_IF_ERROR(state_->fork_guard().Check());
  PARDEV_RETURN_IF_ERROR(state_->CheckCallerIsOutside());
  state_->launcher().Help(*state_);
  PARDEV_RETURN_IF_ERROR(state_->fork_guard().Check());
  // A replica of another device that is asked to stop takes this work with it.
  if (!state_->Wait(absl::InfiniteDuration(),
                    internal::ExecutionState::CurrentStopToken())) {
    state_->Cancel();
    state_->Wait();
  }
  const std::unique_ptr<internal::Task> task = std::move(task_);
  PARDEV_RETURN_IF_ERROR(state_->status());
  return task->TakeResults();
}

bool Execution::WaitFor(absl::Duration duration) const {
  if (task_ == nullptr || state_->fork_guard().forked()) return true;
  // From inside the device's own work, Join fails at once.
  return !state_->CheckCallerIsOutside().ok() || state_->Wait(duration);
}

void Execution::Cancel() const {
  // The copy keeps the state alive if the joiner now destroys this.
  if (const auto state = state_) state->Cancel();
}

std::function<void()> Execution::Canceller() const {
  return [weak = std::weak_ptr(state_)] {
    if (const auto state = weak.lock()) state->Cancel();
  };
}

}  // namespace pardev
