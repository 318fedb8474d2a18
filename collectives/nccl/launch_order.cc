#include "collectives/nccl/launch_order.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "device_thread/poller.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {
namespace {

struct LastWork {
  // Only compared. A stream is kept until its work has ended or been aborted.
  const cuda::Stream* stream = nullptr;
  cuda::Mark end;
};

struct LaunchQueue {
  static LaunchQueue& Get() {
    static auto* const queue = new LaunchQueue;
    return *queue;
  }

  std::mutex mutex;
  std::vector<const LaunchOrder*> waiting;  // Those with tickets, oldest first.
  std::map<int, LastWork> last_work;        // By GPU.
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

LaunchOrder::Ticket::Ticket(LaunchOrder& launch_order)
    : launch_order_(launch_order) {
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  if (launch_order_.tickets_ == 0) queue.waiting.push_back(&launch_order_);
  ++launch_order_.tickets_;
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
  const LastWork& last = queue.last_work[stream.ordinal()];
  if (last.stream == &stream || last.end == nullptr) return absl::OkStatus();
  const cuda::Mark end = last.end;
  lock.unlock();
  return stream.WaitFor(*end);
}

void LaunchOrder::Ticket::Lead(const cuda::Stream& stream,
                               cuda::Mark end) const {
  LastWork work = {&stream, std::move(end)};
  LaunchQueue& queue = LaunchQueue::Get();
  const std::scoped_lock lock(queue.mutex);
  std::swap(queue.last_work[stream.ordinal()], work);
}

}  // namespace pardev::internal::nccl
