// Waits that Ctrl-C ends. The library installs no signal handler, and a host
// can run its own only between waits, so such a wait is cut into slices.

#ifndef PARDEV_DEVICE_THREAD_INTERRUPTIBLE_WAIT_H_
#define PARDEV_DEVICE_THREAD_INTERRUPTIBLE_WAIT_H_

#include "absl/functional/function_ref.h"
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

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_INTERRUPTIBLE_WAIT_H_
