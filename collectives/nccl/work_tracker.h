#ifndef PARDEV_COLLECTIVES_NCCL_WORK_TRACKER_H_
#define PARDEV_COLLECTIVES_NCCL_WORK_TRACKER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/local_group.h"
#include "collectives/nccl/deadline.h"
#include "device_thread/first_error.h"
#include "device_thread/notifier.h"
#include "gpu/event.h"
#include "gpu/launch_counts.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {

// The unfinished work of those ranks of one NCCL communicator that are in this
// process, and whether it has failed. Thread-safe; never calls NCCL. Only
// Open, Close and CheckGpu call CUDA, and they hold no lock of this class then.
//
// An aborted NCCL kernel ends as if it had succeeded, and may feed garbage to
// its peers. So every stream with unfinished work is told before failed()
// turns true, and no rank aborts before that. Other processes cannot be told in
// time, so recent work is remembered, to be declared garbage afterwards.
class WorkTracker final : public cuda::StreamMonitor,
                          public std::enable_shared_from_this<WorkTracker> {
 public:
  // Orders the calls of all ranks, in any process. Each collective has a step
  // of its own, and the transfers between two collectives share one.
  using Step = uint64_t;
  static constexpr Step kNoStep = ~Step{0};

  enum class Kind : uint8_t { kCollective, kTransfer };

  // One label per rank of this process.
  explicit WorkTracker(std::vector<std::string> labels);

  const std::string& label(int local_rank) const { return labels_[local_rank]; }

  // Where a rank's watcher sleeps. Fail notifies it.
  Notifier& notifier(int local_rank) { return ranks_[local_rank].notifier; }

  // Fail abandons them.
  cuda::LaunchCounts& launch_counts() const { return *launch_counts_; }

  // Makes `group` the one that Fail aborts. False if it is too late.
  bool Bind(std::shared_ptr<LocalGroup> group);

  // All NCCL work is enqueued between these two, by one thread at a time for
  // each rank. It counts as written at `position`. The deadline's time runs
  // once the rank's earlier work has ended. Close returns the work's end.
  absl::Status Open(int local_rank, cuda::Stream& stream,
                    cuda::Stream::Position position, const Deadline& deadline,
                    Kind kind = Kind::kCollective);
  absl::StatusOr<cuda::Signal> Close(int local_rank, cuda::Stream& stream);

  // After a fault of the GPU, work never ends. This asks CUDA for one if the
  // rank has unfinished work.
  absl::Status CheckGpu(int local_rank);

  // Forgets the work that has ended, and fails if the oldest left is overdue.
  // Work that is asked to stop spends its grace only while no rank is getting
  // anywhere: none ends a call, or is still busy with what precedes one.
  void Review(int local_rank);

  // Whether the rank has unfinished work besides its newest.
  bool HasEarlierWork(int local_rank);

  bool IsBusy(int local_rank) const { return ranks_[local_rank].busy.load(); }

  // NCCL may notice the loss of another process first, but cannot name it. For
  // such an error, waits briefly for the group's own, and prefers that.
  absl::Status Explain(const absl::Status& error);
  // Whether Fail has been called, or will be after Explain.
  bool is_lost() const { return explaining_.load() || failed(); }

  // Returns the first error that it was given. Does not wait for NCCL.
  absl::Status Fail(const absl::Status& error);
  bool failed() const { return failed_.load(); }
  // An error only once Fail has told the group and the streams.
  absl::Status status() const;

  // The first step with work that has not ended, or had not when this failed.
  Step FirstUnfinished();

  // Fails, and takes the work from `step` on for garbage even if it has ended.
  void FailFrom(Step step, const absl::Status& error);

  // Puts the work so far out of FailFrom's reach: it has ended in all
  // processes.
  void Confirm();

  // The ranks' threads watch the work, whether or not anyone waits for it.
  absl::Status Poll() override { return absl::OkStatus(); }
  void OnTimeout(const absl::Status& error) override;
  bool HasUnfinishedWork() override {
    return FirstUnfinished() != kNoStep && !failed();
  }
  bool IsSettled() override;

 private:
  struct Work {
    std::shared_ptr<cuda::Stream> stream;
    cuda::Stream::Position since;
    Step step;
    Deadline deadline;
    cuda::Signal start;
    std::optional<cuda::Signal> end;  // Unset until Close.
  };

  // Where a step begins on a stream.
  struct Trace {
    std::weak_ptr<cuda::Stream> stream;
    cuda::Stream::Position since;
    Step step;
  };

  struct alignas(kCacheAlignment) RankState {
    // These need the mutex.
    void DropEnded();
    void Remember(const Work& newest);

    // Fail needs it, so it is never held during a call that could block.
    std::mutex mutex;
    std::deque<Work> work;  // Oldest first.
    uint64_t ended = 0;     // Since the last review.
    Step step = 0;          // Of the newest work. Odd for transfers.
    Step aborted_from = kNoStep;
    std::deque<Trace> unconfirmed;  // Oldest first.
    std::weak_ptr<cuda::Stream> monitored;
    std::atomic<bool> busy = false;
    Notifier notifier;
  };

  const std::vector<std::string> labels_;
  std::vector<RankState> ranks_;
  const std::shared_ptr<cuda::LaunchCounts> launch_counts_;
  FirstError cause_;  // Once it has one, no more work is accepted.
  std::atomic<bool> failed_ = false;
  std::atomic<bool> explaining_ = false;
  std::atomic<uint64_t> signs_of_life_ = 0;

  mutable std::mutex mutex_;  // Taken before a rank's.
  std::shared_ptr<LocalGroup> group_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_WORK_TRACKER_H_
