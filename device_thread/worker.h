#ifndef PARDEV_DEVICE_THREAD_WORKER_H_
#define PARDEV_DEVICE_THREAD_WORKER_H_

#include <pthread.h>

#include <cstdint>
#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal {

// The thread and the queue behind a DeviceThread, and behind each replica of a
// parallel device. Jobs are numbered from 1 and run one at a time, in order.
//
// The owner serializes calls to started, HasRoom, Push and TryBorrow, and never
// touches a worker after fork().
class Worker {
 public:
  // Gets the worker's index, so that one small closure serves many workers.
  // Must not throw.
  using Job = absl::AnyInvocable<void(int index)>;

  // The queue holds at least `capacity` jobs, the running one included.
  static absl::StatusOr<std::unique_ptr<Worker>> Create(
      const ThreadOptions& options, int capacity, int index = 0);

  // Blocks until the queued jobs have run. On the worker's own thread it
  // returns at once, and the thread ends after them.
  ~Worker();

  bool IsCurrentThread() const;

  // The number of the last job.
  uint64_t started() const { return started_; }

  // Blocks until job `number` has finished and been destroyed. False after
  // `timeout`. From any thread.
  bool WaitFor(uint64_t number, absl::Duration timeout);

  bool HasRoom();

  // Blocks while there is no room.
  void Push(Job job);

  // If the worker is idle, lets the calling thread stand in for it: later jobs
  // wait until EndBorrow. The worker's thread is not woken.
  bool TryBorrow();
  void EndBorrow();

 private:
  struct Queue;

  Worker(std::shared_ptr<Queue> queue, pthread_t thread);

  std::shared_ptr<Queue> queue_;  // Shared with the thread.
  pthread_t thread_;
  uint64_t started_ = 0;
  uint64_t known_finished_ = 0;  // Spares reads of the thread's cache line.
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_WORKER_H_
