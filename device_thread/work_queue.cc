#include "device_thread/work_queue.h"

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

namespace {

// A doze delays the closure that ends it by less than these have saved.
constexpr uint64_t kRunsBeforeDoze = 16;
constexpr absl::Duration kDozeInterval = absl::Microseconds(150);

}  // namespace

WorkQueue::WorkQueue(int capacity, int index)
    : slots_(std::bit_ceil(static_cast<size_t>(capacity))), index_(index) {}

void WorkQueue::Serve() {
  std::optional<WorkerScope> scope(std::in_place);
  uint64_t dozed_until = 0;
  while (true) {
    uint64_t next = 0;
    bool has_work = false;
    bool may_doze = false;
    pushed_.Wait([&] {
      const bool stop = stopping_.load();
      next = finished_.load() + 1;
      has_work = IsPublished(next) && claimed_.load() < next;
      may_doze = run_by_callers_.load() >= dozed_until + kRunsBeforeDoze;
      return has_work || may_doze || stop;
    });
    if (may_doze) {
      scope.reset();  // So that the others find a CPU to spin on.
      do {
        dozed_until = run_by_callers_.load();
        absl::SleepFor(kDozeInterval);
      } while (run_by_callers_.load() != dozed_until);
      scope.emplace();
    } else if (!has_work) {
      return;
    } else if (Claim(next)) {
      dozed_until = 0;
      run_by_callers_.store(0, std::memory_order_relaxed);
      if (!Run(next)) return;
      finished_.store(next);
      progressed_.NotifyAll();
    }
  }
}

bool WorkQueue::Claim(uint64_t number) {
  uint64_t claimed = claimed_.load();
  return claimed < number && claimed_.compare_exchange_strong(claimed, number);
}

bool WorkQueue::Run(uint64_t number) {
  const ForkGuard fork_guard;
  Closure& closure = SlotOf(number).closure;
  closure(index_);
  if (fork_guard.forked()) return false;
  closure = nullptr;
  return true;
}

void WorkQueue::TryRun(uint64_t number) {
  if (finished_.load() + 1 != number || !Claim(number)) return;
  ++run_by_callers_;
  if (Run(number)) EndBorrow();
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
