#include "parallel_device/watchdog.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// Keeps the clock's arithmetic far from overflow.
constexpr std::chrono::nanoseconds kLongestSleep = std::chrono::hours(24);

}  // namespace

absl::StatusOr<std::unique_ptr<Watchdog>> Watchdog::Create(
    CheckTimeouts check) {
  std::unique_ptr<Watchdog> watchdog(new Watchdog(std::move(check)));
  PARDEV_ASSIGN_OR_RETURN(watchdog->thread_,
                          Thread::Start(
                              {.name = "pardev:watchdog"},
                              [self = watchdog.get()] { self->Serve(); }));
  return watchdog;
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.reset();
}

void Watchdog::CheckWithin(absl::Duration interval) {
  const int64_t nanoseconds = absl::ToInt64Nanoseconds(interval);
  if (promised_.load() <= nanoseconds) return;
  {
    const std::scoped_lock lock(mutex_);
    promised_ = std::min(promised_.load(), nanoseconds);
  }
  wake_.notify_one();
}

void Watchdog::Serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const int64_t promised = promised_.load();
    wake_.wait_for(lock,
                   std::min(std::chrono::nanoseconds(promised), kLongestSleep),
                   [&] { return stopping_ || promised_.load() != promised; });
    // Work that this check misses then finds no promise, and asks again.
    const int64_t asked = promised_.exchange(kNever);
    lock.unlock();
    const int64_t next = absl::ToInt64Nanoseconds(check_());
    lock.lock();
    // Stays on for one interval after a request, so that a stream of short
    // executions wakes this thread once per interval, not once each.
    promised_ =
        std::min({promised_.load(), next, asked != promised ? asked : kNever});
  }
}

}  // namespace pardev::internal
