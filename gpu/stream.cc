#include "gpu/stream.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "gpu/device.h"
#include "gpu/kernel_list.h"
#include "gpu/per_thread.h"
#include "gpu/runtime.h"
#include "gpu/waiting.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

constexpr Stream::Position kForEver = ~Stream::Position{0};

// The host runs about twice this many entries ahead of the GPU. CUDA's queue
// holds about a thousand, of which libraries take their part.
constexpr uint64_t kPaceInterval = 128;

// Far more than the host can run ahead, so the oldest concern finished work.
constexpr size_t kMaxDependents = 4096;

absl::Status NoInterrupt() { return absl::OkStatus(); }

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

  bool AreIdle() {
    std::unique_lock lock(mutex);
    const std::vector<std::weak_ptr<Stream>> known = streams;
    lock.unlock();
    return std::ranges::all_of(known, [](const auto& weak) {
      const std::shared_ptr<Stream> stream = weak.lock();
      return stream == nullptr || stream->IsIdle();
    });
  }

  std::shared_mutex launching;
  std::mutex mutex;
  std::vector<std::weak_ptr<Stream>> streams;
};

// One thread's streams on one GPU.
struct OwnStreams {
  std::shared_ptr<Stream> current;
  std::shared_ptr<Stream> spare;
};

absl::StatusOr<OwnStreams*> OwnStreamsOn(int ordinal) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  auto& all = PerThread<std::vector<OwnStreams>>();
  for (OwnStreams& own : all) {
    if (own.current->ordinal() == ordinal) return &own;
  }
  PARDEV_ASSIGN_OR_RETURN(std::shared_ptr<Stream> stream,
                          Stream::Create(ordinal));
  all.push_back({std::move(stream), nullptr});
  return &all.back();
}

}  // namespace

// The events of marks that nobody holds any more.
class Stream::EventPool {
 public:
  EventPool() { events_.reserve(2 * kPaceInterval); }

  std::unique_ptr<Event> Take() {
    const std::lock_guard lock(mutex_);
    if (events_.empty()) return nullptr;
    std::unique_ptr<Event> event = std::move(events_.back());
    events_.pop_back();
    return event;
  }

  void Put(std::unique_ptr<Event> event) {
    if (!CheckNotForked().ok()) return;
    const std::lock_guard lock(mutex_);
    // This runs in a destructor, so it must not allocate.
    if (events_.size() < events_.capacity()) {
      events_.push_back(std::move(event));
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Event>> events_;
};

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
  ++stream.unpaced_;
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
  PARDEV_RETURN_IF_ERROR(LoadKernels(ordinal));
  std::shared_ptr<Stream> stream(new Stream(ordinal));
  PARDEV_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithFlags(&stream->stream_, cudaStreamNonBlocking),
            absl::StrCat("creating a stream on gpu:", ordinal)));
  stream->event_pool_ = std::make_shared<EventPool>();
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

absl::StatusOr<Mark> Stream::RecordMark() {
  if (lent_at_ != nullptr) return lent_at_;
  std::unique_ptr<Event> event = event_pool_->Take();
  if (event == nullptr) {
    event = std::make_unique<Event>();
    PARDEV_ASSIGN_OR_RETURN(*event, Event::Create(ordinal_));
  }
  PARDEV_RETURN_IF_ERROR(event->Record(*this));
  return Mark(event.release(), [pool = event_pool_](Event* spare) {
    pool->Put(std::unique_ptr<Event>(spare));
  });
}

absl::StatusOr<Mark> Stream::MarkEnd() {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(event_mutex_);
  return RecordMark();
}

absl::StatusOr<Mark> Stream::Lend() {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(event_mutex_);
  PARDEV_ASSIGN_OR_RETURN(lent_at_, RecordMark());
  ++unpaced_;  // For the library's work.
  return lent_at_;
}

void Stream::Reclaim() {
  const std::lock_guard lock(event_mutex_);
  lent_at_ = nullptr;
}

absl::Status Stream::WaitFor(const Event& event) {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  ++unpaced_;
  return Check(cudaStreamWaitEvent(stream_, event.get(), 0),
               "ordering work on a GPU");
}

absl::Status Stream::WaitFor(Stream& other, Position needed) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  if (&other == this) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const Mark end, other.MarkEnd());
  PARDEV_RETURN_IF_ERROR(WaitFor(*end));
  for (Watcher& watcher : other.Watchers()) {
    AddWatcher({std::move(watcher.monitor), /*inherited=*/true});
  }
  if (needed == 0) return absl::OkStatus();
  needed = std::min(needed, other.position());
  // In this order, a failure is either seen here or passed on later.
  other.AddDependent({weak_from_this(), needed, position()});
  return other.StatusAt(needed);
}

void Stream::DependOn(Stream& other, Position needed, Position since) {
  if (&other == this) return;
  other.AddDependent({weak_from_this(), needed, since});
  if (const absl::Status failure = other.StatusAt(needed); !failure.ok()) {
    Spoil(failure, since, /*lasting=*/false);
  }
}

absl::Status Stream::Synchronize(absl::Duration timeout) {
  return Synchronize(timeout, NoInterrupt);
}

absl::Status Stream::Synchronize(absl::Duration timeout,
                                 absl::FunctionRef<absl::Status()> interrupt) {
  const Position last = position();
  PARDEV_ASSIGN_OR_RETURN(const Mark end, MarkEnd());
  const auto failure = [&] {
    PARDEV_RETURN_IF_ERROR(status());
    return StatusAt(last);
  };
  const absl::Status waited = Wait(*end, timeout, [&] {
    PARDEV_RETURN_IF_ERROR(failure());
    return interrupt();
  });
  return waited.ok() ? failure() : waited;
}

absl::Status Stream::Await(const Event& event, absl::Duration timeout) {
  return Wait(event, timeout, NoInterrupt);
}

absl::Status Stream::Drain(absl::Duration timeout) {
  PARDEV_ASSIGN_OR_RETURN(const Mark end, MarkEnd());
  Poller poller;
  do {
    PARDEV_ASSIGN_OR_RETURN(const bool done, end->IsDone());
    if (done) return absl::OkStatus();
  } while (poller.Pause(timeout));
  return TimedOut(ordinal_, timeout);
}

void Stream::AwaitSettled() const {
  for (const Watcher& watcher : Watchers()) {
    if (watcher.inherited) continue;
    const std::shared_ptr<StreamMonitor> monitor = watcher.monitor.lock();
    if (monitor == nullptr || monitor->IsSettled()) continue;
    Poller poller;
    while (!ThreadShouldStop() && poller.Pause(ThreadTimeout()) &&
           !monitor->IsSettled()) {
    }
  }
}

absl::Status Stream::Wait(const Event& event, absl::Duration timeout,
                          absl::FunctionRef<absl::Status()> interrupt) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  Poller poller;
  StopGrace grace;
  do {
    const absl::StatusOr<bool> done = event.IsDone();
    if (!done.ok()) {
      return WithContext(done.status(), absl::StrCat("gpu:", ordinal_));
    }
    PARDEV_RETURN_IF_ERROR(PollMonitors());
    if (*done) return absl::OkStatus();
    PARDEV_RETURN_IF_ERROR(interrupt());
    if (grace.HasPassed()) {
      return absl::CancelledError(absl::StrCat(
          "the execution was asked to stop while it waited for gpu:",
          ordinal_));
    }
  } while (poller.Pause(timeout));

  absl::Status error = TimedOut(ordinal_, timeout);
  for (const Watcher& watcher : Watchers()) {
    if (const auto monitor = watcher.monitor.lock()) monitor->OnTimeout(error);
  }
  return error;
}

bool Stream::IsIdle() const {
  const std::lock_guard lock(event_mutex_);
  return QueryIdle();
}

bool Stream::QueryIdle() const {
  return lent_at_ == nullptr && cudaStreamQuery(stream_) != cudaErrorNotReady;
}

absl::Status Stream::Enqueue(absl::string_view action,
                             absl::FunctionRef<cudaError_t()> enqueue) {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  PARDEV_RETURN_IF_ERROR(Pace(ThreadTimeout()));
  ++unpaced_;
  const cudaError_t error = enqueue();
  Advance();
  if (error == cudaSuccess) return absl::OkStatus();
  return ErrorAsStatus(error, absl::StrCat(action, " on gpu:", ordinal_));
}

absl::Status Stream::Pace(absl::Duration timeout) {
  return Pace(timeout, NoInterrupt);
}

absl::Status Stream::Pace(absl::Duration timeout,
                          absl::FunctionRef<absl::Status()> interrupt) {
  if (unpaced_.load() < kPaceInterval) return absl::OkStatus();
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  std::unique_lock lock(event_mutex_);
  const Mark previous = pace_;
  lock.unlock();
  // A monitor's old error must not stop work that has nothing to wait for.
  if (previous != nullptr && !previous->IsDone().value_or(false)) {
    PARDEV_RETURN_IF_ERROR(Wait(*previous, timeout, interrupt));
  }
  lock.lock();
  PARDEV_ASSIGN_OR_RETURN(pace_, RecordMark());
  unpaced_.store(0);
  return absl::OkStatus();
}

bool Stream::HasPassed(uint64_t fence) {
  const std::unique_lock lock(event_mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return false;
  if (fences_passed_ >= fence) return true;
  const bool may_be_recorded = fence_.IsDone().value_or(false);
  if (may_be_recorded) fences_passed_ = fences_recorded_.load();
  if (fences_passed_ >= fence || QueryIdle()) return true;
  if (may_be_recorded && lent_at_ == nullptr) {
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

void Stream::AddDependent(Dependent dependent) {
  const std::lock_guard lock(mutex_);
  if (dependents_.size() >= kMaxDependents) {
    dependents_.erase(dependents_.begin(),
                      dependents_.begin() + kMaxDependents / 2);
  }
  dependents_.push_back(std::move(dependent));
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
  // A stream's earliest entry covers its others.
  std::ranges::sort(affected, {}, &Dependent::since);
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
  PARDEV_ASSIGN_OR_RETURN(const OwnStreams* const own, OwnStreamsOn(ordinal));
  return own->current.get();
}

absl::Status SwapCurrentStream(int ordinal) {
  PARDEV_ASSIGN_OR_RETURN(OwnStreams* const own, OwnStreamsOn(ordinal));
  if (own->spare == nullptr) {
    PARDEV_ASSIGN_OR_RETURN(own->spare, Stream::Create(ordinal));
  }
  std::swap(own->current, own->spare);
  return absl::OkStatus();
}

Stream* SpareStream(int ordinal) {
  const absl::StatusOr<OwnStreams*> own = OwnStreamsOn(ordinal);
  return own.ok() ? (*own)->spare.get() : nullptr;
}

// The lock is never held while this waits: a collective that one rank has
// launched can end only if the others launch theirs.
bool WhileAllStreamsAreIdle(absl::Duration timeout,
                            absl::FunctionRef<void()> action) {
  AllStreams& all = AllStreams::Get();
  Poller poller;
  do {
    const std::unique_lock lock(all.launching, std::try_to_lock);
    if (lock.owns_lock() && all.AreIdle()) {
      action();
      return true;
    }
  } while (poller.Pause(timeout));
  return false;
}

std::shared_lock<std::shared_mutex> PermitCollective() {
  return std::shared_lock(AllStreams::Get().launching);
}

}  // namespace pardev::internal::cuda
