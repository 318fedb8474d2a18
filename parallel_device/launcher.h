#ifndef PARDEV_PARALLEL_DEVICE_LAUNCHER_H_
#define PARDEV_PARALLEL_DEVICE_LAUNCHER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/communicator_factory.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/replica_stream.h"
#include "collectives/rank_table.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "parallel_device/execution_state.h"
#include "parallel_device/task.h"
#include "parallel_device/tracer.h"
#include "parallel_device/watchdog.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal {

// The one launch path of a parallel device: its threads, the order of its
// executions, and its communicators. Thread-safe.
//
// Only the oldest unfinished execution may use the communicators. A later one
// could not complete a collective sooner anyway, and this way its calls never
// pair with those of another execution, nor does another's failure touch it.
class Launcher {
 public:
  static absl::StatusOr<std::unique_ptr<Launcher>> Create(
      absl::Span<const std::shared_ptr<Device>> devices,
      const ParallelDeviceOptions& options);

  int size() const { return static_cast<int>(names_.size()); }
  int first_rank() const { return first_rank_; }
  int global_size() const { return global_size_; }
  absl::Span<const std::string> warnings() const { return warnings_; }
  // Ranks here are local, but for the one that this prints.
  std::string Label(int rank) const {
    return RankLabel(first_rank_ + rank, names_[rank]);
  }
  // " in process 1 on node7 (rank 1)", or "" if there is no other process.
  std::string Location() const;
  BackendKind backend() const { return factory_->backend(); }
  absl::Duration timeout() const { return timeout_; }
  const ForkGuard& fork_guard() const { return fork_guard_; }

  // Null unless the replica is on a GPU. For that replica's thread only.
  ReplicaStream* stream(int rank) const { return streams_[rank].get(); }

  // Null unless tracing.
  Tracer* tracer() const { return tracer_.get(); }

  // Queues `task`, which must outlive the execution's end, on every replica.
  absl::StatusOr<std::shared_ptr<ExecutionState>> Start(
      Task& task, const CallOptions& options);

  // Start, and a wait in which the caller stands in for the first replica's
  // thread if it can. Returns the execution's status.
  absl::Status Run(Task& task, const CallOptions& options);

  // For the thread that joins `state`: does the first replica's work, if any
  // thread may and its own has not begun.
  void Help(const ExecutionState& state);

  // Run, for a task without collectives that other processes know nothing of.
  absl::Status RunLocally(Task& task);

  // For an execution that cannot start here: fails it in the other processes,
  // which would otherwise pair it with the next. Returns `error`.
  absl::Status Refuse(const absl::Status& error);

  // Blocks until `state` is attached or has been asked to stop.
  void AwaitAttached(ExecutionState& state);

  // For the attached execution of a job, whose replicas have returned. Blocks
  // until those of every process have.
  absl::Status EndRound();

  // "; " and each rank's last collective in execution `number`.
  std::string LastCalls(uint64_t number);

  void CancelAll();

  // Blocks until the executions so far have finished.
  absl::Status Drain();

 private:
  struct Pending {
    std::shared_ptr<ExecutionState> state;
    // Since the watchdog first saw it, or last saw the device make progress.
    std::optional<Stopwatch> quiet = {};
    // What that read when the timeout had first passed.
    std::optional<absl::Duration> overdue_at = {};
  };

  struct Progress {
    bool operator==(const Progress&) const = default;

    uint64_t oldest_execution = 0;
    int unfinished_replicas = 0;
    uint64_t calls_entered = 0;
    uint64_t waits_ended = 0;  // For other processes.
  };

  explicit Launcher(const ParallelDeviceOptions& options);

  void TakePlace(std::vector<std::string> names);
  absl::Status StartThreads(absl::Span<const std::shared_ptr<Device>> devices,
                            const ParallelDeviceOptions& options);

  // Sets `borrowed`, if it is not null, when rank 0 is left to the caller.
  absl::StatusOr<std::shared_ptr<ExecutionState>> Enqueue(
      Task& task, const CallOptions& options, bool* borrowed, bool is_local);
  absl::Status RunAndWait(Task& task, const CallOptions& options,
                          bool is_local);
  void AttachInRound(ExecutionState& state);
  // Leaves `lock` unlocked if it fails.
  absl::Status AwaitRoom(std::unique_lock<std::mutex>& lock,
                         const ExecutionState& state);
  absl::Status CheckCaller() const;
  void DropFinished();
  bool CommunicatorsAreHealthy() const;
  Progress CurrentProgress() const;
  bool WaitsForOtherProcesses() const;
  std::vector<std::shared_ptr<ExecutionState>> PendingExecutions();
  static absl::Duration CheckInterval(absl::Duration timeout);
  void Watch(absl::Duration timeout);
  absl::Duration CheckTimeouts();
  absl::Duration ExpireStalled();

  const ForkGuard fork_guard_;
  const absl::Duration timeout_;
  const absl::Duration check_interval_;
  const size_t max_pending_;
  std::vector<std::string> names_;
  int first_rank_ = 0;
  int global_size_ = 0;
  distributed::Coordinator* coordinator_ = nullptr;  // The factory's.
  std::vector<std::string> warnings_;
  std::mutex round_mutex_;  // Serializes AttachInRound. Taken before mutex_.
  std::vector<std::unique_ptr<ReplicaStream>> streams_;
  bool caller_may_help_ = false;
  std::unique_ptr<Tracer> tracer_;

  // Guards all below, and serializes the use of the threads' queues.
  alignas(kCacheAlignment) std::mutex mutex_;
  uint64_t executions_ = 0;
  std::deque<Pending> pending_;  // Oldest first; some may have finished.
  std::unique_ptr<CommunicatorFactory> factory_;
  CommunicatorSet comms_;  // Made on first use, and after an abort.
  Progress last_progress_;
  std::vector<std::unique_ptr<DeviceThread>> threads_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_LAUNCHER_H_
