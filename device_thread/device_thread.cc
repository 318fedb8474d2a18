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
#include "device_thread/first_error.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "device_thread/stopwatch.h"
#include "device_thread/thread.h"
#include "device_thread/work_queue.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {

struct DeviceThread::State {
  absl::Status CheckCaller() const {
    PARDEV_RETURN_IF_ERROR(fork_guard.Check());
    if (!thread->IsCurrent()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "a device thread cannot start or join its own work; call the function "
        "directly");
  }

  internal::ForkGuard fork_guard;
  // What the next Join reports. Queued work shares it, since that may outlive a
  // DeviceThread that is destroyed on its own thread.
  std::shared_ptr<internal::FirstError> error =
      std::make_shared<internal::FirstError>();
  std::mutex mutex;  // Guards `stop`, and serializes the use of the queue.
  std::stop_source stop;
  std::unique_ptr<internal::Thread> thread;
};

absl::StatusOr<std::unique_ptr<DeviceThread>> DeviceThread::Create(
    const ThreadOptions& options) {
  return Create(options, kMaxPending, 0);
}

absl::StatusOr<std::unique_ptr<DeviceThread>> DeviceThread::Create(
    const ThreadOptions& options, int capacity, int index) {
  internal::WorkerScope::Prepare();
  std::unique_ptr<DeviceThread> result(new DeviceThread(capacity, index));
  PARDEV_ASSIGN_OR_RETURN(
      result->state_->thread,
      internal::Thread::Start(
          options, [queue = result->queue_] { queue->Serve(); }));
  return result;
}

DeviceThread::DeviceThread(int capacity, int index)
    : queue_(std::make_shared<internal::WorkQueue>(capacity, index)),
      state_(std::make_unique<State>()) {}

DeviceThread::~DeviceThread() {
  if (state_->fork_guard.forked()) {
    internal::Abandon(std::pair(std::move(state_), std::move(queue_)));
    return;
  }
  Cancel();
  queue_->Stop();
}

absl::Status DeviceThread::StartExecute(Work work, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(state_->CheckCaller());
  if (work == nullptr) return absl::InvalidArgumentError("the work is empty");
  internal::Stopwatch stopwatch(timeout);
  std::unique_lock lock(state_->mutex);
  while (!queue_->HasRoom()) {
    const uint64_t oldest = queue_->started() + 1 - kMaxPending;
    lock.unlock();
    const absl::Duration sleep = stopwatch.NextSleep();
    if (!queue_->WaitFor(oldest, sleep) && sleep <= absl::ZeroDuration()) {
      return absl::DeadlineExceededError(absl::StrCat(
          "the device thread still has ", kMaxPending,
          " unfinished closures after ", absl::FormatDuration(timeout)));
    }
    lock.lock();
  }
  queue_->Push([work = std::move(work), token = state_->stop.get_token(),
                error = state_->error](int /*index*/) mutable {
    error
        ->Record(token.stop_requested()
                     ? absl::CancelledError("cancelled before it began")
                     : internal::CatchExceptions([&] { return work(token); }))
        .IgnoreError();
  });
  return absl::OkStatus();
}

absl::Status DeviceThread::Join(absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(state_->CheckCaller());
  std::unique_lock lock(state_->mutex);
  const uint64_t last = queue_->started();
  lock.unlock();
  if (queue_->WaitFor(last, timeout)) return state_->error->Take();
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
