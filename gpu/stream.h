// Streams. The host waits for them only by polling, with a deadline.
// A thread that is asked to stop gives up with CANCELLED; see waiting.h.

#ifndef PARDEV_GPU_STREAM_H_
#define PARDEV_GPU_STREAM_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "gpu/event.h"
#include "gpu/waiting.h"

namespace pardev::internal::cuda {

// An event that has been recorded, and will not be again while it is held.
using Mark = std::shared_ptr<const Event>;

// Watches work that can hang or fail unknown to CUDA. Called by any thread
// that waits for the stream, or for one that waits for it; under no lock, and
// possibly by several threads at once.
class StreamMonitor {
 public:
  virtual ~StreamMonitor() = default;

  // Called throughout a wait, and once after the work has ended. An error ends
  // the wait. Call Stream::Fail before aborting anything.
  virtual absl::Status Poll() = 0;

  // The wait is about to return `error`, because its deadline has passed.
  virtual void OnTimeout(const absl::Status& error) = 0;

  // Whether it has work that may yet be aborted.
  virtual bool HasUnfinishedWork() { return false; }

  // False while it is failing streams, or has yet to decide whether work that
  // was asked to stop must be aborted.
  virtual bool IsSettled() { return true; }
};

// A non-blocking stream. Thread-safe. Destroying it makes no call to CUDA: its
// handle serves a later Stream, once the work has ended.
//
// Aborted work ends as if it had succeeded, so the stream keeps track of what
// is garbage. Each piece of work has a position, which only grows, and a Buffer
// remembers the position at which it was written.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  using Position = uint64_t;

  // The first on a GPU loads pardev's kernels there.
  static absl::StatusOr<std::shared_ptr<Stream>> Create(int ordinal);

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  int ordinal() const { return ordinal_; }
  cudaStream_t get() const { return handle_->stream; }

  // The end of the work enqueued so far.
  absl::StatusOr<Mark> MarkEnd();

  // The same as a signal.
  absl::StatusOr<Signal> SignalEnd();

  // SignalEnd, or the last signal if nothing has been counted since.
  absl::StatusOr<Signal> EnsureSignal();

  // To be called for whatever is enqueued on get() other than through Enqueue.
  void CountEntry() { ++entries_; }

  // Makes later work wait for `signal`, of this GPU. Does not block.
  absl::Status WaitFor(const Signal& signal);

  // Makes later work wait for `event`, of any GPU. Does not block.
  absl::Status WaitFor(const Event& event);

  // Makes later work wait for all that `other` holds now, and inherit a failure
  // of its work up to `needed`, by default of any and with 0 of none. Does not
  // block.
  absl::Status WaitFor(Stream& other, Position needed = ~Position{0});

  // Makes what is written from `since` on inherit a failure, past or future, of
  // the work of `other` up to `needed`. Orders nothing, and calls no CUDA.
  void DependOn(Stream& other, Position needed, Position since);

  // Blocks until the work enqueued so far has ended. Returns status(), a
  // monitor's or CUDA's error, or DEADLINE_EXCEEDED; the work may then go on.
  absl::Status Synchronize(absl::Duration timeout = ThreadTimeout());

  // The same, but an error from `interrupt`, which is polled, ends the wait.
  absl::Status Synchronize(absl::Duration timeout,
                           absl::FunctionRef<absl::Status()> interrupt);

  // Blocks until `event`, recorded on this stream, is done. Ignores status().
  absl::Status Await(const Event& event, absl::Duration timeout);

  // Blocks until the work has ended, even if it failed. Calls no monitor.
  absl::Status Drain(absl::Duration timeout);

  // Blocks until its own monitors are settled, or the thread's limits end that.
  void AwaitSettled() const;

  // Whether a monitor, of this stream or of one that it has waited for, has
  // unfinished work.
  bool MayYetFail() const;

  // Whether all work has ended, or else CUDA's error.
  absl::StatusOr<bool> Query() const;

  // Whether all work has ended, or has been dropped after a fault.
  bool IsIdle() const { return Query().value_or(true); }

  // Blocks if the GPU is hundreds of launches and events behind, since CUDA
  // would block with no deadline once its queue is full. Fails as Await does,
  // or with an error from `interrupt`, which is polled.
  absl::Status Pace(absl::Duration timeout);
  absl::Status Pace(absl::Duration timeout,
                    absl::FunctionRef<absl::Status()> interrupt);

  // Paces, then calls `enqueue`, with this GPU current, to add a piece of work.
  absl::Status Enqueue(absl::string_view action,
                       absl::FunctionRef<cudaError_t()> enqueue);

  // Names the work enqueued so far, for HasPassed. Makes no call to CUDA.
  uint64_t Fence() const { return handle_->signals.load() + 1; }
  // Whether that work has ended. The answer may lag by a call or two.
  bool HasPassed(uint64_t fence);

  // The monitor is dropped when its owner releases it.
  void AddMonitor(std::weak_ptr<StreamMonitor> monitor);

  Position position() const { return position_.load(); }

  // Starts a new position and returns it. Call before enqueuing work that may
  // be aborted, then pass that work's output to NoteWrite.
  Position Advance() { return ++position_; }

  // Declares as garbage what is written from `since` until Recover, here and on
  // streams that waited for it. Reading such a Buffer gives `error` for ever.
  void Fail(const absl::Status& error, Position since);

  // The first error given to Fail since Recover.
  absl::Status status() const;

  // Clears status(), so that later work counts again.
  void Recover();

  // Whether what was written at `position` is good, as far as is known.
  absl::Status StatusAt(Position position) const;

  // Whether anything written here has ever been found to be garbage.
  bool ever_failed() const { return ever_failed_.load(); }

 private:
  class EventPool;

  // What CUDA has given to a stream. It is never given back.
  struct Handle {
    int ordinal;
    cudaStream_t stream = nullptr;
    std::atomic<uint64_t>* counter = nullptr;  // Pinned.
    std::atomic<uint64_t> signals = 0;         // Enqueued so far.
    std::unique_ptr<EventPool> event_pool;
    std::atomic<bool> in_use = true;
  };

  struct Failure {
    Position begin;
    Position end;
    absl::Status error;
  };
  // From its position `since` on, `stream` relies on our work up to `needed`.
  struct Dependent {
    std::weak_ptr<Stream> stream;
    Position needed;
    Position since;
  };

  struct Watcher {
    std::weak_ptr<StreamMonitor> monitor;
    // Of a stream that this one has waited for. Its errors arrive by Spoil.
    bool inherited;
  };

  explicit Stream(int ordinal) : ordinal_(ordinal) {}

  static absl::StatusOr<Handle*> TakeHandle(int ordinal);

  void Spoil(const absl::Status& error, Position since, bool lasting);
  void AddDependent(Dependent dependent);
  void AddWatcher(Watcher watcher);
  std::vector<Watcher> Watchers() const;
  absl::Status PollMonitors() const;
  absl::StatusOr<Signal> WriteSignal();  // Needs `signal_mutex_`.
  absl::Status Wait(absl::FunctionRef<absl::StatusOr<bool>()> is_done,
                    absl::Duration timeout,
                    absl::FunctionRef<absl::Status()> interrupt);

  const int ordinal_;
  Handle* handle_ = nullptr;
  std::atomic<Position> position_ = 1;
  std::atomic<bool> ever_failed_ = false;
  std::atomic<uint64_t> entries_ = 0;   // Ever put in CUDA's queue.
  std::atomic<uint64_t> paced_at_ = 0;  // Of those, the ones before `pace_`.

  // Held while a signal is enqueued. Guards the next two.
  std::mutex signal_mutex_;
  uint64_t signalled_at_ = 0;  // The entries up to the last signal.
  Signal pace_;

  // Never held during a call to CUDA.
  mutable std::mutex mutex_;
  absl::Status status_;
  std::vector<Failure> failures_;
  std::vector<Dependent> dependents_;
  std::vector<Watcher> watchers_;
};

// The calling thread's stream on a GPU, made on first use. It lives until the
// thread ends; shared_from_this() keeps it longer. Fails as CheckDevice does.
absl::StatusOr<Stream*> CurrentStream(int ordinal);

// The calling thread's other stream on a GPU, or null if it has never called
// SwapCurrentStream.
Stream* SpareStream(int ordinal);

// Calls `action` once no stream of any GPU has work left, and keeps collectives
// from starting meanwhile. Returns false instead after `timeout`.
bool WhileAllStreamsAreIdle(absl::Duration timeout,
                            absl::FunctionRef<void()> action);

// To be held while launching a kernel that waits for another GPU's. Blocks
// while such an `action` runs.
std::shared_lock<std::shared_mutex> PermitCollective();

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_STREAM_H_
