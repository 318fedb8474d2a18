// Waits that Ctrl-C ends. The library installs no signal handler, and a host
// can run its own only between waits, so such a wait is cut into slices.

#ifndef PARDEV_DEVICE_THREAD_INTERRUPTIBLE_WAIT_H_
#define PARDEV_DEVICE_THREAD_INTERRUPTIBLE_WAIT_H_

#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace pardev::internal {

inline constexpr absl::Duration kWaitSlice = absl::Milliseconds(20);

// Calls `wait_for`, which blocks for at most its argument, until it returns
// true. Returns false as soon as `interrupted`, which is asked between the
// calls and may throw, returns true.
inline bool WaitInterruptibly(absl::FunctionRef<bool(absl::Duration)> wait_for,
                              absl::FunctionRef<bool()> interrupted) {
  while (!wait_for(kWaitSlice)) {
    if (interrupted()) return false;
  }
  return true;
}

// The same for a call that runs on the host's own thread. While this lives,
// that thread's waits for other processes call `ask` once per slice, holding no
// lock. An error from it fails the call.
class WaitWatcher {
 public:
  explicit WaitWatcher(absl::FunctionRef<absl::Status()> ask)
      : ask_(ask), outer_(std::exchange(innermost, this)) {}
  WaitWatcher(const WaitWatcher&) = delete;
  WaitWatcher& operator=(const WaitWatcher&) = delete;
  ~WaitWatcher() { innermost = outer_; }

  static absl::Status Ask() {
    return innermost == nullptr ? absl::OkStatus() : innermost->ask_();
  }

 private:
  static inline thread_local const WaitWatcher* innermost = nullptr;

  absl::FunctionRef<absl::Status()> ask_;
  const WaitWatcher* outer_;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_INTERRUPTIBLE_WAIT_H_
