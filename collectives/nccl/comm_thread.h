#ifndef PARDEV_COLLECTIVES_NCCL_COMM_THREAD_H_
#define PARDEV_COLLECTIVES_NCCL_COMM_THREAD_H_

#include <nccl.h>

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/launch_order.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/work_tracker.h"
#include "device_thread/fork_guard.h"
#include "device_thread/stopwatch.h"
#include "gpu/stream.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal::nccl {

// One rank's non-blocking NCCL communicator, and the one thread that creates,
// uses, aborts and destroys it. That thread also reviews the rank's work in the
// tracker, and aborts once the tracker has failed. Since no caller is ever
// inside NCCL, a deadline holds even where NCCL blocks.
//
// One thread at a time may call its methods.
class CommThread {
 public:
  struct Config {
    const Library* library;
    ncclUniqueId id;
    int rank;
    int size;
    int gpu;
    std::shared_ptr<WorkTracker> tracker;
    int local_rank;
    // Kept between 2 and 10 seconds, it bounds each step of the teardown.
    absl::Duration timeout;
    // Null if some ranks are in other processes.
    std::shared_ptr<LaunchOrder> launch_order = nullptr;
  };

  // Starts to connect, which ends with one small all-reduce, since NCCL sets up
  // its transports only then. Does not block.
  static absl::StatusOr<std::unique_ptr<CommThread>> Create(
      const Config& config);

  // Shuts down, and waits for that. A thread stuck in NCCL is left behind.
  ~CommThread();

  // After an error from `deadline`, the comm thread goes on connecting.
  absl::Status AwaitConnection(Deadline deadline);

  // Has the operations enqueued on `stream` as one group, within an open entry
  // of the tracker. The stream is lent to NCCL until AwaitEnqueued.
  void Submit(absl::Span<const Operation> operations, cuda::Stream& stream);

  // An error has failed the tracker, and NCCL will enqueue nothing more.
  absl::Status AwaitEnqueued(Deadline deadline);

  // The two together, unless there are no operations.
  absl::Status Enqueue(absl::Span<const Operation> operations,
                       cuda::Stream& stream, const Deadline& deadline) {
    if (operations.empty()) return absl::OkStatus();
    Submit(operations, stream);
    return AwaitEnqueued(deadline);
  }

  // Blocks until NCCL has been aborted, after the tracker has failed, and then
  // until `stream` is idle.
  void AwaitAbort(cuda::Stream& stream);

  // Waits for the unfinished work, then starts the teardown. The ranks of one
  // process all do this before any is destroyed.
  void ShutDown();

 private:
  class Owner;

  CommThread(std::shared_ptr<Owner> owner,
             std::unique_ptr<DeviceThread> thread);

  ForkGuard fork_guard_;
  std::shared_ptr<Owner> owner_;
  std::unique_ptr<DeviceThread> thread_;
  cuda::Stream* borrowed_ = nullptr;
  Clock::time_point closed_at_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_COMM_THREAD_H_
