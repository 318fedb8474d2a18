#include "pardev/device_thread/device_thread.h"

#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "device_thread/stopwatch.h"
#include "device_thread/worker.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace {

// The error that the next Join reports. Queued work shares it, since that may
// outlive a DeviceThread that is destroyed on its own thread.
class FirstError {
 public:
  void Record(absl::Status status) {
    if (status.ok()) return;
    const std::scoped_lock lock(mutex_);
    if (internal::Outranks(status, error_)) error_ = std::move(status);
  }

  absl::Status Take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(error_, absl::OkStatus());
  }

 private:
  std::mutex mutex_;
  absl::Status error_;
};

}  // namespace

struct DeviceThread::State {
  absl::Status CheckCaller() const {
    PARDEV_RETURN_IF_ERROR(fork_guard.Check());
    if (!worker->IsCurrentThread()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "a device thread cannot start or join its own work; call the function "
        "directly");
  }

  internal::ForkGuard fork_guard;
  std::shared_ptr<FirstError> error = std::make_shared<FirstError>();
  std::mutex mutex;  // Guards `stop`, and serializes the use of `worker`.
  std::stop_source stop;
  std::unique_ptr<internal::Worker> worker;
};

absl::StatusOr<std::unique_ptr<DeviceThread>> DeviceThread::Create(
    const ThreadOptions& options) {
  auto state = std::make_unique<State>();
  PARDEV_ASSIGN_OR_RETURN(state->worker,
                          internal::Worker::Create(options, kMaxPending));
  return std::unique_ptr<DeviceThread>(new DeviceThread(std::move(state)));
}

DeviceThread::DeviceThread(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

DeviceThread::~DeviceThread() {
  if (state_->fork_guard.forked()) {
    internal::Abandon(std::move(state_));
  } else {
    Cancel();
  }
}

absl::Status DeviceThread::StartExecute(Work work, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(state_->CheckCaller());
  if (work == nullptr) return absl::InvalidArgumentError("the work is empty");
  internal::Worker& worker = *state_->worker;
  internal::Stopwatch stopwatch(timeout);
  std::unique_lock lock(state_->mutex);
  while (!worker.HasRoom()) {
    const uint64_t oldest = worker.started() + 1 - kMaxPending;
    lock.unlock();
    const absl::Duration sleep = stopwatch.NextSleep();
    if (!worker.WaitFor(oldest, sleep) && sleep <= absl::ZeroDuration()) {
      return absl::DeadlineExceededError(absl::StrCat(
          "the device thread still has ", kMaxPending,
          " unfinished closures after ", absl::FormatDuration(timeout)));
    }
    lock.lock();
  }
  worker.Push([work = std::move(work), token = state_->stop.get_token(),
               error = state_->error](int /*index*/) mutable {
    error->Record(token.stop_requested()
                      ? absl::CancelledError("cancelled before it began")
                      : internal::CatchExceptions([&] { return work(token); }));
  });
  return absl::OkStatus();
}

absl::Status DeviceThread::Join(absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(state_->CheckCaller());
  std::unique_lock lock(state_->mutex);
  const uint64_t last = state_->worker->started();
  lock.unlock();
  if (state_->worker->WaitFor(last, timeout)) return state_->error->Take();
  return absl::DeadlineExceededError(absl::StrCat(
      "the device thread is still working after ",
      absl::FormatDuration(timeout), "; cancel it, or join again"));
}

void DeviceThread::Cancel() {
  if (state_->fork_guard.forked()) return;
  std::stop_source stop;
  {
    const std::scoped_lock lock(state_->mutex);
    stop.swap(state_->stop);
  }
  stop.request_stop();
}

}  // namespace pardev
