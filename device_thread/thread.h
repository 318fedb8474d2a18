#ifndef PARDEV_DEVICE_THREAD_THREAD_H_
#define PARDEV_DEVICE_THREAD_THREAD_H_

#include <pthread.h>

#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal {

// A running thread, named and placed as ThreadOptions say.
class Thread {
 public:
  // Blocks until the thread is in its place. After an error `body` never runs.
  static absl::StatusOr<std::unique_ptr<Thread>> Start(
      const ThreadOptions& options, absl::AnyInvocable<void()> body);
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;

  // Blocks until `body` has returned, unless called from it.
  ~Thread();

  bool IsCurrent() const { return pthread_equal(handle_, pthread_self()) != 0; }

 private:
  explicit Thread(pthread_t handle) : handle_(handle) {}

  pthread_t handle_;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_THREAD_H_
