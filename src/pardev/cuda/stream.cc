#include "pardev/cuda/stream.h"

#include <cuda_runtime_api.h>
#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "pardev/cuda/device.h"
#include "pardev/cuda/runtime.h"
#include "pardev/device_thread/errors.h"
#include "pardev/device_thread/notifier.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

constexpr Stream::Position kForEver = ~Stream::Position{0};

// The host runs at most twice this many pieces of work ahead of the GPU. CUDA's
// queue holds about a thousand, of which events and libraries take their part.
constexpr uint64_t kPaceInterval = 128;

// Far more than the host can run ahead, so the oldest concern finished work.
constexpr size_t kMaxDependents = 4096;

// Paces a polling loop, so that it ends at most a sixteenth late.
class Poller {
 public:
  explicit Poller(absl::Duration timeout) : backoff_(timeout, true) {}

  // Returns false once the time is up.
  bool Pause() {
    if (backoff_.Spin()) return true;
    const absl::Duration remaining = backoff_.Remaining();
    if (remaining <= absl::ZeroDuration()) return false;
    const absl::Duration waited = absl::FromChrono(Clock::now() - start_);
    absl::SleepFor(std::min({waited / 16, remaining, absl::Milliseconds(1)}));
    return true;
  }

 private:
  Backoff backoff_;
  Clock::time_point start_ = Clock::now();
};

absl::Status TimedOut(int ordinal, absl::Duration timeout) {
  return absl::DeadlineExceededError(
      absl::StrCat("gpu:", ordinal, " did not finish its work within ",
                   absl::FormatDuration(timeout)));
}

struct AllStreams {
  static AllStreams& Get() {
    static auto* const all = new AllStreams;
    return *all;
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<Stream>> streams;
};

using ThreadStreams = std::vector<std::shared_ptr<Stream>>;

// A thread_local vector would be gone before the destructors of statics run.
thread_local ThreadStreams* thread_streams = nullptr;

ThreadStreams& StreamsOfThisThread() {
  if (thread_streams == nullptr) {
    static const pthread_key_t key = [] {
      pthread_key_t created{};
      pthread_key_create(&created, [](void* streams) {
        thread_streams = nullptr;
        delete static_cast<ThreadStreams*>(streams);
      });
      return created;
    }();
    thread_streams = new ThreadStreams;
    pthread_setspecific(key, thread_streams);
  }
  return *thread_streams;
}

}  // namespace

absl::StatusOr<Event> Event::Create(int ordinal) {
  const DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  Event event;
  PARDEV_RETURN_IF_ERROR(
      Check(cudaEventCreateWithFlags(&event.event_, cudaEventDisableTiming),
            "creating a GPU event"));
  return event;
}

Event::Event(Event&& other) noexcept
    : event_(std::exchange(other.event_, nullptr)) {}

Event& Event::operator=(Event&& other) noexcept {
  std::swap(event_, other.event_);
  return *this;
}

Event::~Event() {
  if (event_ != nullptr && CheckNotForked().ok()) cudaEventDestroy(event_);
}

absl::Status Event::Record(Stream& stream) {
  const DeviceScope scope(stream.ordinal());
  PARDEV_RETURN_IF_ERROR(scope.status());
  return Check(cudaEventRecord(event_, stream.get()), "recording a GPU event");
}

absl::StatusOr<bool> Event::IsDone() const {
  if (event_ == nullptr) return true;
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const cudaError_t state = cudaEventQuery(event_);
  if (state == cudaErrorNotReady) return false;
  PARDEV_RETURN_IF_ERROR(Check(state, "running work on a GPU"));
  return true;
}

absl::StatusOr<std::shared_ptr<Stream>> Stream::Create(int ordinal) {
  PARDEV_RETURN_IF_ERROR(CheckDevice(ordinal));
  const DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  std::shared_ptr<Stream> stream(new Stream(ordinal));
  PARDEV_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithFlags(&stream->stream_, cudaStreamNonBlocking),
            absl::StrCat("creating a stream on gpu:", ordinal)));
  PARDEV_ASSIGN_OR_RETURN(stream->handover_, Event::Create(ordinal));
  PARDEV_ASSIGN_OR_RETURN(stream->fence_, Event::Create(ordinal));

  AllStreams& all = AllStreams::Get();
  const std::lock_guard lock(all.mutex);
  std::erase_if(all.streams, [](const auto& old) { return old.expired(); });
  all.streams.push_back(stream);
  return stream;
}

Stream::~Stream() {
  if (stream_ != nullptr && CheckNotForked().ok()) cudaStreamDestroy(stream_);
}

absl::Status Stream::WaitFor(const Event& event) {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  return Check(cudaStreamWaitEvent(stream_, event.get(), 0),
               "ordering work on a GPU");
}

absl::Status Stream::WaitFor(Stream& other, Position needed) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  if (&other == this) return absl::OkStatus();
  {
    const std::lock_guard lock(other.event_mutex_);
    PARDEV_RETURN_IF_ERROR(other.handover_.Record(other));
    PARDEV_RETURN_IF_ERROR(WaitFor(other.handover_));
  }
  for (Watcher& watcher : other.Watchers()) {
    AddWatcher({std::move(watcher.monitor), /*inherited=*/true});
  }
  if (needed == 0) return absl::OkStatus();
  needed = std::min(needed, other.position());
  // In this order, a failure is either seen here or passed on later.
  other.AddDependent(*this, needed);
  return other.StatusAt(needed);
}

absl::Status Stream::Synchronize(absl::Duration timeout) {
  return Synchronize(timeout, [] { return absl::OkStatus(); });
}

absl::Status Stream::Synchronize(absl::Duration timeout,
                                 absl::FunctionRef<absl::Status()> interrupt) {
  const Position last = position();
  PARDEV_ASSIGN_OR_RETURN(const Event event, RecordNewEvent());
  const auto failure = [&] {
    PARDEV_RETURN_IF_ERROR(status());
    return StatusAt(last);
  };
  const absl::Status waited = Wait(event, timeout, [&] {
    PARDEV_RETURN_IF_ERROR(failure());
    return interrupt();
  });
  return waited.ok() ? failure() : waited;
}

absl::Status Stream::Await(const Event& event, absl::Duration timeout) {
  return Wait(event, timeout, [] { return absl::OkStatus(); });
}

absl::Status Stream::Drain(absl::Duration timeout) {
  PARDEV_ASSIGN_OR_RETURN(const Event event, RecordNewEvent());
  Poller poller(timeout);
  do {
    PARDEV_ASSIGN_OR_RETURN(const bool done, event.IsDone());
    if (done) return absl::OkStatus();
  } while (poller.Pause());
  return TimedOut(ordinal_, timeout);
}

absl::Status Stream::Wait(const Event& event, absl::Duration timeout,
                          absl::FunctionRef<absl::Status()> interrupt) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  Poller poller(timeout);
  do {
    const absl::StatusOr<bool> done = event.IsDone();
    if (!done.ok()) {
      return WithContext(done.status(), absl::StrCat("gpu:", ordinal_));
    }
    PARDEV_RETURN_IF_ERROR(PollMonitors());
    if (*done) return absl::OkStatus();
    PARDEV_RETURN_IF_ERROR(interrupt());
  } while (poller.Pause());

  absl::Status error = TimedOut(ordinal_, timeout);
  for (const Watcher& watcher : Watchers()) {
    if (const auto monitor = watcher.monitor.lock()) monitor->OnTimeout(error);
  }
  return error;
}

absl::StatusOr<Event> Stream::RecordNewEvent() {
  PARDEV_ASSIGN_OR_RETURN(Event event, Event::Create(ordinal_));
  PARDEV_RETURN_IF_ERROR(event.Record(*this));
  return event;
}

bool Stream::IsIdle() const {
  return cudaStreamQuery(stream_) != cudaErrorNotReady;
}

absl::Status Stream::Enqueue(absl::string_view action,
                             absl::FunctionRef<cudaError_t()> enqueue) {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  if (++enqueued_ % kPaceInterval == 0) {
    if (absl::Status paced = Pace(); !paced.ok()) {
      --enqueued_;
      return paced;
    }
  }
  const cudaError_t error = enqueue();
  Advance();
  if (error == cudaSuccess) return absl::OkStatus();
  return ErrorAsStatus(error, absl::StrCat(action, " on gpu:", ordinal_));
}

absl::Status Stream::Pace() {
  PARDEV_ASSIGN_OR_RETURN(Event event, RecordNewEvent());
  {
    const std::lock_guard lock(event_mutex_);
    std::swap(event, pace_);
  }
  // A monitor's old error must not stop work that has nothing to wait for.
  if (event.IsDone().value_or(false)) return absl::OkStatus();
  return Await(event, kDefaultTimeout);
}

bool Stream::HasPassed(uint64_t fence) {
  const std::unique_lock lock(event_mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return false;
  if (fences_passed_ >= fence) return true;
  const bool may_be_recorded = fence_.IsDone().value_or(false);
  if (may_be_recorded) fences_passed_ = fences_recorded_.load();
  if (fences_passed_ >= fence || IsIdle()) return true;
  if (may_be_recorded) {
    // Counted first, so that later work gets the next fence. If the record
    // fails, the old one must not pass for it.
    ++fences_recorded_;
    if (!fence_.Record(*this).ok()) --fences_recorded_;
  }
  return false;
}

void Stream::AddMonitor(std::weak_ptr<StreamMonitor> monitor) {
  AddWatcher({std::move(monitor), /*inherited=*/false});
}

void Stream::AddWatcher(Watcher watcher) {
  const std::lock_guard lock(mutex_);
  std::erase_if(watchers_,
                [](const Watcher& old) { return old.monitor.expired(); });
  for (Watcher& old : watchers_) {
    if (!old.monitor.owner_before(watcher.monitor) &&
        !watcher.monitor.owner_before(old.monitor)) {
      old.inherited = old.inherited && watcher.inherited;
      return;
    }
  }
  watchers_.push_back(std::move(watcher));
}

std::vector<Stream::Watcher> Stream::Watchers() const {
  const std::lock_guard lock(mutex_);
  return watchers_;
}

absl::Status Stream::PollMonitors() const {
  for (const Watcher& watcher : Watchers()) {
    const std::shared_ptr<StreamMonitor> monitor = watcher.monitor.lock();
    if (monitor == nullptr) continue;
    absl::Status health = monitor->Poll();
    if (!health.ok() && !watcher.inherited) return health;
  }
  return absl::OkStatus();
}

void Stream::AddDependent(Stream& stream, Position needed) {
  const std::lock_guard lock(mutex_);
  if (dependents_.size() >= kMaxDependents) {
    dependents_.erase(dependents_.begin(),
                      dependents_.begin() + kMaxDependents / 2);
  }
  dependents_.push_back({stream.weak_from_this(), needed, stream.position()});
}

void Stream::Fail(const absl::Status& error, Position since) {
  if (!error.ok() && CheckNotForked().ok()) {
    Spoil(error, since, /*lasting=*/true);
  }
}

void Stream::Spoil(const absl::Status& error, Position since, bool lasting) {
  std::vector<Dependent> affected;
  {
    const std::lock_guard lock(mutex_);
    ever_failed_ = true;
    if (lasting && status_.ok()) status_ = error;
    failures_.push_back({since, lasting ? kForEver : Advance(), error});
    std::erase_if(dependents_, [&](const Dependent& dependent) {
      if (dependent.needed >= since) affected.push_back(dependent);
      return dependent.needed >= since;
    });
  }
  // A stream's first entry is its earliest, and covers the others.
  std::vector<std::shared_ptr<Stream>> spoiled;
  for (const Dependent& dependent : affected) {
    std::shared_ptr<Stream> stream = dependent.stream.lock();
    if (stream == nullptr || std::ranges::count(spoiled, stream) > 0) continue;
    stream->Spoil(error, dependent.since, /*lasting=*/false);
    spoiled.push_back(std::move(stream));
  }
}

absl::Status Stream::status() const {
  if (!ever_failed_) return absl::OkStatus();
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(mutex_);
  return status_;
}

void Stream::Recover() {
  if (!ever_failed_ || !CheckNotForked().ok()) return;
  const std::lock_guard lock(mutex_);
  const Position end = Advance();
  for (Failure& failure : failures_) failure.end = std::min(failure.end, end);
  status_ = absl::OkStatus();
}

absl::Status Stream::StatusAt(Position position) const {
  if (!ever_failed_) return absl::OkStatus();
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(mutex_);
  for (const Failure& failure : failures_) {
    if (position >= failure.begin && position < failure.end) {
      return failure.error;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Stream*> CurrentStream(int ordinal) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  ThreadStreams& streams = StreamsOfThisThread();
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream->ordinal() == ordinal) return stream.get();
  }
  PARDEV_ASSIGN_OR_RETURN(std::shared_ptr<Stream> stream,
                          Stream::Create(ordinal));
  return streams.emplace_back(std::move(stream)).get();
}

bool AwaitAllStreamsIdle(absl::Duration timeout) {
  AllStreams& all = AllStreams::Get();
  Poller poller(timeout);
  do {
    std::vector<std::weak_ptr<Stream>> streams;
    {
      const std::lock_guard lock(all.mutex);
      streams = all.streams;
    }
    const bool idle = std::ranges::all_of(streams, [](const auto& weak) {
      const std::shared_ptr<Stream> stream = weak.lock();
      return stream == nullptr || stream->IsIdle();
    });
    if (idle) return true;
  } while (poller.Pause());
  return false;
}

}  // namespace pardev::internal::cuda
