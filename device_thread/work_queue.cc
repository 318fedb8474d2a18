#include "device_thread/work_queue.h"

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/time/time.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

WorkQueue::WorkQueue(int capacity, int index)
    : slots_(std::bit_ceil(static_cast<size_t>(capacity))), index_(index) {}

void WorkQueue::Serve() {
  const WorkerScope scope;
  const ForkGuard fork_guard;
  while (true) {
    uint64_t next = 0;
    bool has_work = false;
    pushed_.Wait([&] {
      const bool stop = stopping_.load();
      next = finished_.load() + 1;
      has_work = IsPublished(next);
      return has_work || stop;
    });
    if (!has_work) return;
    Closure& closure = SlotOf(next).closure;
    closure(index_);
    if (fork_guard.forked()) return;  // The closure forked; this is the child.
    closure = nullptr;
    finished_.store(next);
    progressed_.NotifyAll();
  }
}

void WorkQueue::Stop() {
  stopping_.store(true);
  pushed_.NotifyAll();
}

bool WorkQueue::WaitFor(uint64_t number, absl::Duration timeout) {
  return progressed_.Wait([&] { return finished_.load() >= number; }, timeout);
}

bool WorkQueue::HasRoom() {
  const size_t capacity = slots_.size();
  if (started_ - known_finished_ >= capacity) {
    known_finished_ = finished_.load();
  }
  return started_ - known_finished_ < capacity;
}

void WorkQueue::Push(Closure closure) {
  if (!HasRoom()) {
    WaitFor(started_ + 1 - slots_.size(), absl::InfiniteDuration());
  }
  Slot& slot = SlotOf(++started_);
  slot.closure = std::move(closure);
  slot.number.store(started_);
  pushed_.NotifyAll();
}

bool WorkQueue::TryBorrow() {
  if (finished_.load() != started_) return false;
  ++started_;  // A closure that is never published, so the thread cannot pass
               // it.
  return true;
}

void WorkQueue::EndBorrow() {
  const uint64_t borrowed = ++finished_;
  if (IsPublished(borrowed + 1)) pushed_.NotifyAll();
  progressed_.NotifyAll();
}

}  // namespace pardev::internal
