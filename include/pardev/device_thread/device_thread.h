#ifndef PARDEV_DEVICE_THREAD_DEVICE_THREAD_H_
#define PARDEV_DEVICE_THREAD_DEVICE_THREAD_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace pardev {
namespace internal {
class WorkQueue;
}  // namespace internal

// How long a wait lasts unless the caller says otherwise.
inline constexpr absl::Duration kDefaultTimeout = absl::Minutes(10);

struct ThreadOptions {
  // Shown by debuggers and profilers, cut to 15 bytes.
  std::string name;
  // In bytes. Unset means the system's default.
  std::optional<size_t> stack_size;
  std::optional<size_t> guard_size;
  // The logical CPUs to run on, by the system's numbers. Empty means any.
  std::vector<int> cpus;
  // Runs on this NUMA node's CPUs, and prefers its memory.
  std::optional<int> numa_node;
};

// One thread that runs closures in the order in which they were started. A
// parallel device has one for each replica. Thread-safe. After fork(), every
// call in the child fails.
class DeviceThread {
 public:
  // Long work should return soon after its token asks it to stop. An exception
  // becomes an error with its text.
  using Work = absl::AnyInvocable<absl::Status(const std::stop_token&)>;

  // StartExecute blocks while this many closures are unfinished.
  static constexpr int kMaxPending = 256;

  // INVALID_ARGUMENT if the options cannot be met, such as an absent CPU.
  static absl::StatusOr<std::unique_ptr<DeviceThread>> Create(
      const ThreadOptions& options = {});

  // Cancels, then blocks until the running closure returns.
  ~DeviceThread();

  // Queues `work`, which the thread then owns. Blocks only while the queue is
  // full; if that outlasts `timeout`, drops `work` with DEADLINE_EXCEEDED.
  // FAILED_PRECONDITION on the thread itself.
  absl::Status StartExecute(Work work,
                            absl::Duration timeout = kDefaultTimeout);

  // Blocks until all work started so far has finished, and returns the first
  // error since the last Join; any other error outranks CANCELLED. After
  // `timeout` it returns DEADLINE_EXCEEDED and leaves the work pending.
  // FAILED_PRECONDITION on the thread itself.
  absl::Status Join(absl::Duration timeout = kDefaultTimeout);

  // Asks the running closure to stop and skips the queued ones, which count as
  // CANCELLED. Later work is unaffected. Does not block.
  void Cancel();

 private:
  friend class internal::WorkQueue;
  struct State;

  static absl::StatusOr<std::unique_ptr<DeviceThread>> Create(
      const ThreadOptions& options, int capacity, int index);
  DeviceThread(int capacity, int index);

  std::shared_ptr<internal::WorkQueue> queue_;  // Shared with the thread.
  std::unique_ptr<State> state_;
};

}  // namespace pardev

#endif  // PARDEV_DEVICE_THREAD_DEVICE_THREAD_H_
