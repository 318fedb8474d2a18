#include "pardev/parallel_device/execution.h"

#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/fork_guard.h"
#include "parallel_device/launch.h"
#include "parallel_device/task.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

Execution::Execution(absl::Status refusal) : refusal_(std::move(refusal)) {}

Execution::Execution(std::unique_ptr<internal::Task> task,
                     std::shared_ptr<internal::Launch> launch)
    : task_(std::move(task)), launch_(std::move(launch)) {}

Execution::Execution(Execution&& other) noexcept
    : task_(std::move(other.task_)),
      launch_(std::move(other.launch_)),
      refusal_(std::exchange(other.refusal_, absl::OkStatus())) {}

Execution& Execution::operator=(Execution&& other) noexcept {
  Execution incoming(std::move(other));
  std::swap(task_, incoming.task_);
  std::swap(launch_, incoming.launch_);
  std::swap(refusal_, incoming.refusal_);
  return *this;
}

Execution::~Execution() {
  if (task_ == nullptr) return;
  launch_->Cancel();
  if (launch_->fork_guard().forked() || launch_->EnclosesCaller()) {
    internal::Abandon(std::move(task_));  // Waiting would never end.
  } else {
    launch_->Wait();
  }
}

absl::StatusOr<Tensors> Execution::Join() {
  if (task_ == nullptr) {
    if (!refusal_.ok()) return std::exchange(refusal_, absl::OkStatus());
    return absl::FailedPreconditionError(
        "this execution has been joined already, or moved from");
  }
  PARDEV_RETURN_IF_ERROR(launch_->fork_guard().Check());
  PARDEV_RETURN_IF_ERROR(launch_->CheckCallerIsOutside());
  // A replica of another device that is asked to stop takes this work with it.
  if (!launch_->Wait(absl::InfiniteDuration(),
                     internal::Launch::CurrentStopToken())) {
    launch_->Cancel();
    launch_->Wait();
  }
  const std::unique_ptr<internal::Task> task = std::move(task_);
  PARDEV_RETURN_IF_ERROR(launch_->status());
  return task->TakeResults();
}

bool Execution::WaitFor(absl::Duration duration) const {
  if (task_ == nullptr || launch_->fork_guard().forked()) return true;
  // From inside the device's own work, Join fails at once.
  return !launch_->CheckCallerIsOutside().ok() || launch_->Wait(duration);
}

void Execution::Cancel() const {
  // The copy keeps the launch alive if the joiner now destroys this.
  if (const auto launch = launch_) launch->Cancel();
}

std::function<void()> Execution::Canceller() const {
  return [weak = std::weak_ptr(launch_)] {
    if (const auto launch = weak.lock()) launch->Cancel();
  };
}

}  // namespace pardev
