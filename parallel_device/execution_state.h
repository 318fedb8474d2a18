#ifndef PARDEV_PARALLEL_DEVICE_EXECUTION_STATE_H_
#define PARDEV_PARALLEL_DEVICE_EXECUTION_STATE_H_

#include <atomic>
#include <cstdint>
#include <stop_token>
#include <string>

#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "device_thread/first_error.h"
#include "device_thread/float_mode.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/communicator.h"

namespace pardev::internal {
namespace distributed {
class Coordinator;
}  // namespace distributed

class Launcher;
class Task;

// The shared state of one execution: who has run, the first error, the stop
// source. Thread-safe.
//
// Queues and cancellers may hold it long after it has finished, when its task
// and its launcher may be gone. They touch those two only while they hold one
// of the counts that keep it unfinished.
class ExecutionState {
 public:
  // `parent` is the execution whose replica blocks on this one, or null.
  ExecutionState(Launcher& launcher, Task& task, absl::Duration timeout,
                 const ExecutionState* parent);
  ~ExecutionState();

  // The execution whose replica the calling thread is running, or null.
  static const ExecutionState* Current();
  static std::stop_token CurrentStopToken();

  // Whether the calling thread works for this execution, directly or through
  // other devices.
  bool IsAncestorOfCaller() const;

  // FAILED_PRECONDITION if it does so for any execution of `launcher`.
  static absl::Status CheckCallerIsOutside(const Launcher* launcher);
  absl::Status CheckCallerIsOutside() const {
    return CheckCallerIsOutside(&launcher_);
  }

  Launcher& launcher() const { return launcher_; }
  Task& task() const { return task_; }
  absl::Duration timeout() const { return timeout_; }
  const std::stop_token& stop_token() const { return stop_token_; }
  const ForkGuard& fork_guard() const { return fork_guard_; }

  // Its place in the launcher's order, from 1. Set before any replica runs.
  uint64_t number() const { return number_; }
  void set_number(uint64_t number) { number_ = number; }

  // Its number in the first replica's queue.
  uint64_t first_closure() const { return first_closure_; }
  void set_first_closure(uint64_t number) { first_closure_ = number; }

  // Makes it the round of `coordinator` that has its number, before any replica
  // runs. It then fails if the round does, and ends only when all processes
  // have.
  void JoinRound(distributed::Coordinator& coordinator);
  bool spans_processes() const { return coordinator_.load() != nullptr; }

  // Unless finished: fails if its round has, after a look at the coordinator's
  // messages if `poll`.
  void CheckRemoteFailure(bool poll);

  // Fail, with an error that may have come from another process.
  void FailFromCoordinator(const absl::Status& error);

  // Does one replica's part on the calling thread, unless it was skipped.
  void RunReplica(int rank);

  // Unless finished: records `error`, aborts the collectives, asks the running
  // replicas to stop and skips the others. Runs the user's stop callbacks, so
  // the caller must hold no lock.
  void Fail(const absl::Status& error);
  void Cancel();

  // Fails with DEADLINE_EXCEEDED, which names the replicas that are missing.
  void Expire();

  // Fail, for a running replica: with the cause if a collective has failed, and
  // then with its own `error`, if any, under its name.
  void FailReplica(int rank, const absl::Status& error);

  bool finished() const { return unfinished_.load() == 0; }
  bool failed() const { return error_.failed(); }
  bool uses_collectives() const { return uses_collectives_.load(); }
  int unfinished() const { return unfinished_.load(); }

  // Block until finished, or else until `timeout` or a stop request.
  bool Wait(absl::Duration timeout = absl::InfiniteDuration());
  bool Wait(absl::Duration timeout, const std::stop_token& stop);

  // The first error so far.
  absl::Status status() const { return error_.status(); }

  // "waiting for rank 1 (CPU:1)", and each rank's last collective. The launcher
  // must be alive, and not locked.
  std::string DescribeWait() const;

  // Gives this execution the launcher's communicators. Every earlier execution
  // must have finished.
  void Attach(CommunicatorSet* comms);
  bool attached() const { return comms_.load() != nullptr; }

  // Blocks until attached.
  absl::StatusOr<Communicator*> CommunicatorOf(int rank);

 private:
  enum class Stage : uint8_t {
    kQueued,
    kRunning,
    kAwaitingAttach,
    kReturned,
    kSkipped
  };

  template <typename MakeError>
  void FailWith(MakeError make_error);
  bool Hold();
  void Commit();
  absl::Status WithName(const absl::Status& error) const;
  const CommunicatorSet* CommunicatorsInUse() const;
  void AbortCollectives();
  void Release(int counts);

  // Each replica writes these two, and the joiner polls the first.
  std::atomic<int> unfinished_;
  absl::FixedArray<std::atomic<Stage>, 8> stages_;
  Notifier on_finished_;

  Launcher& launcher_;
  Task& task_;
  std::atomic<CommunicatorSet*> comms_ = nullptr;
  std::atomic<distributed::Coordinator*> coordinator_ = nullptr;
  uint64_t number_ = 0;
  uint64_t first_closure_ = 0;
  const absl::Duration timeout_;
  const ForkGuard fork_guard_;
  // The caller's, in which every replica starts.
  const FloatMode float_mode_ = FloatMode::Current();
  // A failure spares communicators that this execution has not touched.
  std::atomic<bool> uses_collectives_ = false;
  // Dismissed once all processes have agreed that the execution succeeded.
  FirstError error_;
  const ExecutionState* const parent_;
  Clock::time_point created_;  // Only while tracing.
  std::stop_source stop_source_;
  const std::stop_token stop_token_ = stop_source_.get_token();
  std::atomic<int> returned_ = 0;  // Only in a job.
};

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_EXECUTION_STATE_H_
