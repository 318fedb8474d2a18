#ifndef PARDEV_COLLECTIVES_NCCL_CONNECTION_H_
#define PARDEV_COLLECTIVES_NCCL_CONNECTION_H_

#include <nccl.h>

#include <cstdint>
#include <memory>
#include <unordered_set>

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

// One rank of an NCCL communicator. The caller launches its operations itself,
// once NCCL has connected for their like. Two threads do the rest:
//
// - The watcher connects, reviews the rank's work in the tracker, and aborts
//   once that has failed. In between it makes no call to CUDA and takes no lock
//   that is held across one, since CUDA's lock may be with a thread that waits
//   for the very kernel to be aborted.
// - The helper makes the calls that may block: a launch for which NCCL may have
//   to connect, so that the caller's deadline holds, and the query that finds a
//   fault of the GPU.
//
// One thread at a time may call its methods.
class Connection {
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
  static absl::StatusOr<std::unique_ptr<Connection>> Create(
      const Config& config);

  // Shuts down, and waits for that. A thread stuck in NCCL is left behind.
  ~Connection();

  // After an error from `deadline`, it goes on connecting.
  absl::Status AwaitConnection(const Deadline& deadline);

  // Has the operations enqueued on `stream` as one group, within an open entry
  // of the tracker. Waits for no peer to connect. The caller enqueues nothing
  // else there until AwaitEnqueued.
  void Submit(absl::Span<const Operation> operations, cuda::Stream& stream);

  // An error has failed the tracker, and NCCL will enqueue nothing more.
  absl::Status AwaitEnqueued(const Deadline& deadline);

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
  class Shared;

  explicit Connection(std::shared_ptr<Shared> shared);

  ForkGuard fork_guard_;
  std::shared_ptr<Shared> shared_;
  std::unique_ptr<DeviceThread> watcher_;
  std::unique_ptr<DeviceThread> helper_;
  std::unordered_set<uint64_t> routes_;  // RouteOf each operation so far.
  Clock::time_point closed_at_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_CONNECTION_H_
