#ifndef PARDEV_PARALLEL_DEVICE_WATCHDOG_H_
#define PARDEV_PARALLEL_DEVICE_WATCHDOG_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/thread.h"

namespace pardev::internal {

// A thread that checks timeouts while there is work to watch, and otherwise
// sleeps. It enforces timeouts even when every other thread, the caller's too,
// is stuck in a user's code, and spares the launch path a look at the clock.
class Watchdog {
 public:
  // Returns the time until the next check, which may be infinite.
  using CheckTimeouts = absl::AnyInvocable<absl::Duration()>;

  static absl::StatusOr<std::unique_ptr<Watchdog>> Create(CheckTimeouts check);

  // Blocks until the current check, if any, returns.
  ~Watchdog();

  // Ensures that a check starts within `interval`. Cheap if one will anyway.
  void CheckWithin(absl::Duration interval);

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  explicit Watchdog(CheckTimeouts check) : check_(std::move(check)) {}

  void Serve();

  CheckTimeouts check_;
  // A bound, in nanoseconds, on the time until the next check starts.
  std::atomic<int64_t> promised_ = kNever;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;  // Guarded by mutex_, as are writes to promised_.
  std::unique_ptr<Thread> thread_;
};

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_WATCHDOG_H_
