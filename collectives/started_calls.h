#ifndef PARDEV_COLLECTIVES_STARTED_CALLS_H_
#define PARDEV_COLLECTIVES_STARTED_CALLS_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "collectives/pending_transfer.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal {

class Endpoint;
class LocalGroup;

// What a Request refers to. Thread-safe. Once finished, it needs neither its
// endpoint nor its group.
class RequestState {
 public:
  // For queued work, which calls Complete.
  explicit RequestState(LocalGroup& group);
  // For a transfer, which its first Wait completes.
  RequestState(Endpoint& endpoint, const Call& call);

  void Complete(const absl::Status& status);
  bool finished() const { return finished_.load(); }

  // Those of Request.
  absl::Status Wait();
  bool WaitFor(absl::Duration duration);
  void Cancel();
  int source() const { return transfer_.peer; }

 private:
  friend class StartedCalls;

  const ForkGuard fork_guard_;
  const std::weak_ptr<LocalGroup> group_;
  std::atomic<bool> finished_ = false;
  absl::Status status_;
  Notifier on_finished_;

  // Only for a transfer.
  Endpoint* const endpoint_ = nullptr;
  std::mutex waiting_;  // Held while the endpoint is used.
  Shape shape_;
  Call call_ = {};
  PendingTransfer transfer_ = {};
};

// The calls of one rank that go on beside its thread: an ordered queue, and
// transfers. Thread-safe, for that thread and the queue's.
class StartedCalls {
 public:
  explicit StartedCalls(Endpoint& endpoint) : endpoint_(endpoint) {}

  // Cancels what is unfinished, and waits for it. Takes null too.
  static void Destroy(std::unique_ptr<StartedCalls>& calls);

  // Both leave every failure to the result, unless they throw before anything
  // has begun.
  std::shared_ptr<RequestState> Queue(absl::AnyInvocable<absl::Status()> work);
  std::shared_ptr<RequestState> StartTransfer(const Call& call);

  // Blocks until the queue is empty, except on its own thread.
  void AwaitQueue();
  // The same, and for the transfers too.
  void FinishAll();

 private:
  void Keep(std::shared_ptr<RequestState> request);
  absl::Status DriveTransfers();

  const ForkGuard fork_guard_;
  Endpoint& endpoint_;
  std::unique_ptr<DeviceThread> queue_;  // Started on first use.

  std::mutex mutex_;                                     // Guards the rest.
  std::vector<std::shared_ptr<RequestState>> requests_;  // Some have finished.
  // Between processes, moves the data of transfers for which nobody waits.
  std::unique_ptr<DeviceThread> driver_;
  std::atomic<bool> driver_is_due_ = false;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_STARTED_CALLS_H_
