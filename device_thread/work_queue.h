#ifndef PARDEV_DEVICE_THREAD_WORK_QUEUE_H_
#define PARDEV_DEVICE_THREAD_WORK_QUEUE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/notifier.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal {

// The queue of a DeviceThread. A parallel device pushes to it directly, since
// its executions have their own errors and cancellation. Closures are numbered
// from 1 and run one at a time, in order.
//
// The owner serializes calls to started, HasRoom, Push and TryBorrow, and never
// touches a queue after fork().
class WorkQueue {
 public:
  // Gets the queue's index, so that one small closure serves many threads.
  // Must not throw.
  using Closure = absl::AnyInvocable<void(int index)>;

  // Starts a thread whose queue holds at least `capacity` closures, the running
  // one included.
  static absl::StatusOr<std::unique_ptr<DeviceThread>> StartThread(
      const ThreadOptions& options, int capacity, int index = 0) {
    return DeviceThread::Create(options, capacity, index);
  }
  static WorkQueue& Of(const DeviceThread& thread) { return *thread.queue_; }

  WorkQueue(int capacity, int index);

  // The thread's whole life: runs closures until Stop, and then those left.
  void Serve();
  void Stop();

  // The number of the last closure.
  uint64_t started() const { return started_; }

  // Blocks until closure `number` has finished and been destroyed. False after
  // `timeout`. From any thread.
  bool WaitFor(uint64_t number, absl::Duration timeout);

  bool HasRoom();

  // Blocks while there is no room.
  void Push(Closure closure);

  // If the queue is idle, lets the calling thread stand in for its own: later
  // closures wait until EndBorrow. That thread is not woken.
  bool TryBorrow();
  void EndBorrow();

  // If closure `number` is the next and has not begun, runs it on the calling
  // thread, which may be any. While callers keep doing so, the queue's thread
  // is not woken, and may take up to 0.4 ms to notice a closure that is left to
  // it.
  void TryRun(uint64_t number);

 private:
  struct alignas(kCacheAlignment) Slot {
    std::atomic<uint64_t> number = 0;  // Publishes `closure`.
    Closure closure;
  };

  Slot& SlotOf(uint64_t number) { return slots_[number & (slots_.size() - 1)]; }
  bool IsPublished(uint64_t number) {
    return SlotOf(number).number.load() == number;
  }

  // Whether the calling thread is the one to run the next closure, `number`.
  bool Claim(uint64_t number);
  // False in the child if the closure has forked.
  bool Run(uint64_t number);

  std::vector<Slot> slots_;
  const int index_;
  std::atomic<bool> stopping_ = false;
  Notifier pushed_;
  Notifier progressed_;
  alignas(kCacheAlignment) std::atomic<uint64_t> finished_ = 0;
  std::atomic<uint64_t> claimed_ = 0;
  std::atomic<uint64_t> run_by_callers_ = 0;  // In a row.
  // The owner's. The second spares it reads of the thread's cache line.
  alignas(kCacheAlignment) uint64_t started_ = 0;
  uint64_t known_finished_ = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_WORK_QUEUE_H_
