#ifndef PARDEV_DEVICE_THREAD_FORK_GUARD_H_
#define PARDEV_DEVICE_THREAD_FORK_GUARD_H_

#include <atomic>

#include "absl/status/status.h"

namespace pardev::internal {

// Tells an object that it has been copied into a child of fork(), where its
// threads are gone and its locks may be held forever.
class ForkGuard {
 public:
  ForkGuard();

  bool forked() const {
    return generation_ != current_generation_.load(std::memory_order_relaxed);
  }

  // FAILED_PRECONDITION if forked().
  absl::Status Check() const { return forked() ? Error() : absl::OkStatus(); }

 private:
  static absl::Status Error();

  static inline std::atomic<int> current_generation_ = 0;
  int generation_;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_FORK_GUARD_H_
