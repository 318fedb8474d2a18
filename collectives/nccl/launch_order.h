#ifndef PARDEV_COLLECTIVES_NCCL_LAUNCH_ORDER_H_
#define PARDEV_COLLECTIVES_NCCL_LAUNCH_ORDER_H_

#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/nccl/work_tracker.h"
#include "gpu/event.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {

// A communicator's right to launch on its GPUs, all of which are in this
// process. NCCL can deadlock unless communicators that share GPUs run in one
// order on them all, so they launch one at a time, in the order of asking, and
// each one's kernels wait for the last one's. Thread-safe.
class LaunchOrder {
 public:
  // The communicator keeps its place in the queue while any rank has a ticket.
  class Ticket {
   public:
    // One for each of the `ranks` of a call. The place is kept until all of
    // those have been taken and dropped.
    explicit Ticket(LaunchOrder& launch_order, int ranks = 1);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Blocks until the communicator is first in the launch order, its tracker
    // fails or `interrupt` gives an error.
    absl::Status Await(absl::FunctionRef<absl::Status()> interrupt) const;

    // After that, around the work on each stream: makes it wait for the last
    // NCCL work on its GPU, and makes the next wait for `end`.
    absl::Status Follow(cuda::Stream& stream) const;
    void Lead(const cuda::Stream& stream, cuda::Signal end) const;

   private:
    LaunchOrder& launch_order_;
  };

  // Once `tracker` has failed, nobody waits for this communicator any more.
  LaunchOrder(std::vector<int> gpus, std::shared_ptr<const WorkTracker> tracker)
      : gpus_(std::move(gpus)), tracker_(std::move(tracker)) {}
  LaunchOrder(const LaunchOrder&) = delete;
  LaunchOrder& operator=(const LaunchOrder&) = delete;
  ~LaunchOrder();

 private:
  bool IsFirst() const;

  const std::vector<int> gpus_;
  const std::shared_ptr<const WorkTracker> tracker_;
  // Guarded by the queue's mutex.
  int tickets_ = 0;
  int untaken_ = 0;  // Of those, the ones whose ranks have yet to come.
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_LAUNCH_ORDER_H_
