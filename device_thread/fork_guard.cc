#include "device_thread/fork_guard.h"

#include <pthread.h>

#include <atomic>

#include "absl/status/status.h"

namespace pardev::internal {

ForkGuard::ForkGuard()
    : generation_(fork_generation.load(std::memory_order_relaxed)) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
}

absl::Status ForkGuard::Error() {
  return absl::FailedPreconditionError(
      "this object was created before fork(), and cannot be used in the child; "
      "create a new one there, or start the process with exec");
}

}  // namespace pardev::internal
