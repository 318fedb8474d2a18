#include "collectives/nccl/launch_order.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "device_thread/poller.h"
#include "gpu/event.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {
namespace {

struct LaunchQueue {
  static LaunchQueue& Get() {
    static auto* const queue = new LaunchQueue;
    return *queue;
  }

  std::mutex mutex;
  std::vector<const LaunchOrder*> waiting;  // Those with tickets, oldest first.
  std::map<int, cuda::Signal> last_end;     // By GPU.
};

}  // namespace

bool LaunchOrder::IsFirst() const {
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  return std::none_of(
      queue.waiting.begin(), std::ranges::find(queue.waiting, this),
      [&](const LaunchOrder* earlier) {
        return !earlier->tracker_->failed() &&
               std::ranges::find_first_of(gpus_, earlier->gpus_) != gpus_.end();
      });
}

// After a failure, a rank may never have come for its ticket.
LaunchOrder::~LaunchOrder() {
  if (tickets_ == 0) return;
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  std::erase(queue.waiting, this);
}

LaunchOrder::Ticket::Ticket(LaunchOrder& launch_order, int ranks)
    : launch_order_(launch_order) {
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  if (launch_order_.tickets_ == 0) queue.waiting.push_back(&launch_order_);
  if (ranks > 1 && launch_order_.untaken_ > 0) {
    --launch_order_.untaken_;
    return;
  }
  launch_order_.tickets_ += ranks;
  launch_order_.untaken_ += ranks - 1;
}

LaunchOrder::Ticket::~Ticket() {
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  if (--launch_order_.tickets_ == 0) std::erase(queue.waiting, &launch_order_);
}

absl::Status LaunchOrder::Ticket::Await(
    absl::FunctionRef<absl::Status()> interrupt) const {
  absl::Status status;
  PollUntil([&] {
    status = launch_order_.tracker_->status();
    if (status.ok() && launch_order_.IsFirst()) return true;
    if (status.ok()) status = interrupt();
    return !status.ok();
  });
  return status;
}

// Not for all that the other stream holds by now, which may be waiting for a
// rank that has already launched this very call.
absl::Status LaunchOrder::Ticket::Follow(cuda::Stream& stream) const {
  LaunchQueue& queue = LaunchQueue::Get();
  std::unique_lock lock(queue.mutex);
  const cuda::Signal end = queue.last_end[stream.ordinal()];
  lock.unlock();
  return stream.WaitFor(end);
}

void LaunchOrder::Ticket::Lead(const cuda::Stream& stream,
                               cuda::Signal end) const {
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  queue.last_end[stream.ordinal()] = end;
}

}  // namespace pardev::internal::nccl
