#include "gpu/stream.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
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
#include "gpu/driver.h"
#include "gpu/event.h"
#include "gpu/kernel_list.h"
#include "gpu/launch_counts.h"
#include "gpu/per_thread.h"
#include "gpu/pinned.h"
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

absl::StatusOr<Stream::Handle*> Stream::TakeHandle(int ordinal) {
  static std::mutex mutex;
  static auto* const handles = new std::vector<std::unique_ptr<Handle>>;
  const std::scoped_lock lock(mutex);
  for (const std::unique_ptr<Handle>& old : *handles) {
    if (old->ordinal == ordinal && !old->in_use.load() &&
        CheckDone(cudaStreamQuery(old->stream)).value_or(false)) {
      old->in_use.store(true);
      return old.get();
    }
  }
  auto handle = std::make_unique<Handle>(ordinal);
  handle->event_pool = std::make_unique<EventPool>();
  PARDEV_ASSIGN_OR_RETURN(void* const counter,
                          AllocatePinned(sizeof(uint64_t)));
  handle->counter = new (counter) std::atomic<uint64_t>(0);
  PARDEV_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithFlags(&handle->stream, cudaStreamNonBlocking),
            absl::StrCat("creating a stream on gpu:", ordinal)));
  return handles->emplace_back(std::move(handle)).get();
}

absl::StatusOr<std::shared_ptr<Stream>> Stream::Create(int ordinal) {
  PARDEV_RETURN_IF_ERROR(CheckDevice(ordinal));
  const DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  AwaitPeerLaunches();
  PARDEV_RETURN_IF_ERROR(LoadKernels(ordinal));
  std::shared_ptr<Stream> stream(new Stream(ordinal));
  PARDEV_ASSIGN_OR_RETURN(stream->handle_, TakeHandle(ordinal));

  AllStreams& all = AllStreams::Get();
  const std::lock_guard lock(all.mutex);
  std::erase_if(all.streams, [](const auto& old) { return old.expired(); });
  all.streams.push_back(stream);
  return stream;
}

Stream::~Stream() {
  if (handle_ != nullptr) handle_->in_use.store(false);
}

absl::StatusOr<Mark> Stream::MarkEnd() {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  EventPool* const pool = handle_->event_pool.get();
  std::unique_ptr<Event> event = pool->Take();
  if (event == nullptr) {
    event = std::make_unique<Event>();
    PARDEV_ASSIGN_OR_RETURN(*event, Event::Create(ordinal_));
  }
  PARDEV_RETURN_IF_ERROR(event->Record(*this));
  return Mark(event.release(), [pool](Event* spare) {
    pool->Put(std::unique_ptr<Event>(spare));
  });
}

absl::StatusOr<Signal> Stream::WriteSignal() {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  // Counted first, so that later work gets the next fence.
  const Signal signal = {handle_->counter, ++handle_->signals};
  const uint64_t entries = ++entries_;
  const cudaError_t error =
      driver::WriteValue(get(), signal.counter, signal.number);
  if (error != cudaSuccess) {
    --handle_->signals;
    return ErrorAsStatus(error, "marking work on a GPU");
  }
  signalled_at_ = entries;
  return signal;
}

absl::StatusOr<Signal> Stream::SignalEnd() {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(signal_mutex_);
  return WriteSignal();
}

absl::StatusOr<Signal> Stream::EnsureSignal() {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(signal_mutex_);
  if (signalled_at_ != entries_.load()) return WriteSignal();
  return Signal{handle_->counter, handle_->signals.load()};
}

absl::Status Stream::WaitFor(const Signal& signal) {
  if (signal.counter == handle_->counter || signal.IsReached()) {
    return absl::OkStatus();
  }
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  CountEntry();
  return Check(driver::WaitValue(get(), signal.counter, signal.number),
               "ordering work on a GPU");
}

absl::Status Stream::WaitFor(const Event& event) {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  CountEntry();
  return Check(cudaStreamWaitEvent(get(), event.get(), 0),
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
  const auto is_done = [&] { return end->IsDone(); };
  const absl::Status waited = Wait(is_done, timeout, [&] {
    PARDEV_RETURN_IF_ERROR(failure());
    return interrupt();
  });
  return waited.ok() ? failure() : waited;
}

absl::Status Stream::Await(const Event& event, absl::Duration timeout) {
  return Wait([&] { return event.IsDone(); }, timeout, NoInterrupt);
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

bool Stream::MayYetFail() const {
  return std::ranges::any_of(Watchers(), [](const Watcher& watcher) {
    const std::shared_ptr<StreamMonitor> monitor = watcher.monitor.lock();
    return monitor != nullptr && monitor->HasUnfinishedWork();
  });
}

absl::Status Stream::Wait(absl::FunctionRef<absl::StatusOr<bool>()> is_done,
                          absl::Duration timeout,
                          absl::FunctionRef<absl::Status()> interrupt) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  Poller poller;
  StopGrace grace;
  do {
    const absl::StatusOr<bool> done = is_done();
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

absl::StatusOr<bool> Stream::Query() const {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  return CheckDone(cudaStreamQuery(get()));
}

absl::Status Stream::Enqueue(absl::string_view action,
                             absl::FunctionRef<cudaError_t()> enqueue) {
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  PARDEV_RETURN_IF_ERROR(Pace(ThreadTimeout()));
  const cudaError_t error = enqueue();
  CountEntry();
  Advance();
  if (error == cudaSuccess) return absl::OkStatus();
  return ErrorAsStatus(error, absl::StrCat(action, " on gpu:", ordinal_));
}

absl::Status Stream::Pace(absl::Duration timeout) {
  return Pace(timeout, NoInterrupt);
}

absl::Status Stream::Pace(absl::Duration timeout,
                          absl::FunctionRef<absl::Status()> interrupt) {
  if (entries_.load() < paced_at_.load() + kPaceInterval) {
    return absl::OkStatus();
  }
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  std::unique_lock lock(signal_mutex_);
  const Signal previous = pace_;
  lock.unlock();
  // A monitor's old error must not stop work that has nothing to wait for.
  if (!previous.IsReached()) {
    const auto is_done = [&] { return previous.IsReached() ? true : Query(); };
    PARDEV_RETURN_IF_ERROR(Wait(is_done, timeout, interrupt));
  }
  lock.lock();
  PARDEV_ASSIGN_OR_RETURN(pace_, WriteSignal());
  paced_at_.store(entries_.load());
  return absl::OkStatus();
}

bool Stream::HasPassed(uint64_t fence) {
  if (Signal{handle_->counter, fence}.IsReached() || IsIdle()) return true;
  const std::unique_lock lock(signal_mutex_, std::try_to_lock);
  // One at a time, or else those who ask could fill the queue.
  if (lock.owns_lock() &&
      Signal{handle_->counter, handle_->signals.load()}.IsReached()) {
    WriteSignal().IgnoreError();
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
