#include "device_thread/worker.h"

#include <pthread.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <future>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "device_thread/topology.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

constexpr size_t kMaxThreadNameLength = 15;

using ThreadBody = absl::AnyInvocable<void()>;

absl::StatusOr<pthread_t> StartThread(const ThreadOptions& options,
                                      ThreadBody body) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  const absl::Cleanup destroy = [&] { pthread_attr_destroy(&attributes); };
  if (options.stack_size &&
      pthread_attr_setstacksize(&attributes, *options.stack_size) != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a stack of ", *options.stack_size, " bytes is too small"));
  }
  if (options.guard_size) {
    pthread_attr_setguardsize(&attributes, *options.guard_size);
  }
  auto* argument = new ThreadBody(std::move(body));
  const auto run = [](void* pointer) -> void* {
    const std::unique_ptr<ThreadBody> owned(static_cast<ThreadBody*>(pointer));
    (*owned)();
    return nullptr;
  };
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, argument);
  if (error == 0) return thread;
  delete argument;
  return absl::Status(
      error == EINVAL ? absl::StatusCode::kInvalidArgument
                      : absl::StatusCode::kResourceExhausted,
      absl::StrCat("cannot start a thread (",
                   std::generic_category().message(error),
                   "); check its stack and guard sizes, and `ulimit -u`"));
}

}  // namespace

struct Worker::Queue {
  struct alignas(kCacheAlignment) Slot {
    std::atomic<uint64_t> number = 0;  // Publishes `job`.
    Job job;
  };

  explicit Queue(int capacity)
      : slots(std::bit_ceil(static_cast<size_t>(capacity))) {}

  Slot& SlotOf(uint64_t number) { return slots[number & (slots.size() - 1)]; }

  bool IsPublished(uint64_t number) {
    return SlotOf(number).number.load() == number;
  }

  void Serve(int index) {
    const WorkerScope scope;
    const ForkGuard fork_guard;
    while (true) {
      uint64_t next = 0;
      bool has_job = false;
      pushed.Wait([&] {
        const bool stop = stopping.load();
        next = finished.load() + 1;
        has_job = IsPublished(next);
        return has_job || stop;
      });
      if (!has_job) return;
      Job& job = SlotOf(next).job;
      job(index);
      if (fork_guard.forked()) return;  // The job forked; this is the child.
      job = nullptr;
      finished.store(next);
      progressed.NotifyAll();
    }
  }

  std::vector<Slot> slots;
  std::atomic<bool> stopping = false;
  Notifier pushed;
  Notifier progressed;
  alignas(kCacheAlignment) std::atomic<uint64_t> finished = 0;
};

absl::StatusOr<std::unique_ptr<Worker>> Worker::Create(
    const ThreadOptions& options, int capacity, int index) {
  WorkerScope::Prepare();
  auto queue = std::make_shared<Queue>(capacity);
  std::promise<absl::Status> promise;
  std::future<absl::Status> placed = promise.get_future();
  auto body = [queue, options, index, promise = std::move(promise)]() mutable {
    if (!options.name.empty()) {
      pthread_setname_np(pthread_self(),
                         options.name.substr(0, kMaxThreadNameLength).c_str());
    }
    // In a library from dlopen, the first exception of a thread allocates, and
    // aborts if it cannot. So let that not be a std::bad_alloc.
    [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
    promise.set_value(CatchExceptions(
        [&] { return PlaceThisThread(options.cpus, options.numa_node); }));
    queue->Serve(index);
  };
  PARDEV_ASSIGN_OR_RETURN(const pthread_t thread,
                          StartThread(options, std::move(body)));
  std::unique_ptr<Worker> worker(new Worker(std::move(queue), thread));
  PARDEV_RETURN_IF_ERROR(placed.get());
  return worker;
}

Worker::Worker(std::shared_ptr<Queue> queue, pthread_t thread)
    : queue_(std::move(queue)), thread_(thread) {}

Worker::~Worker() {
  queue_->stopping.store(true);
  queue_->pushed.NotifyAll();
  if (IsCurrentThread()) {
    pthread_detach(thread_);
  } else {
    pthread_join(thread_, nullptr);
  }
}

bool Worker::IsCurrentThread() const {
  return pthread_equal(thread_, pthread_self()) != 0;
}

bool Worker::WaitFor(uint64_t number, absl::Duration timeout) {
  return queue_->progressed.Wait(
      [&] { return queue_->finished.load() >= number; }, timeout);
}

bool Worker::HasRoom() {
  const size_t capacity = queue_->slots.size();
  if (started_ - known_finished_ >= capacity) {
    known_finished_ = queue_->finished.load();
  }
  return started_ - known_finished_ < capacity;
}

void Worker::Push(Job job) {
  if (!HasRoom()) {
    WaitFor(started_ + 1 - queue_->slots.size(), absl::InfiniteDuration());
  }
  Queue::Slot& slot = queue_->SlotOf(++started_);
  slot.job = std::move(job);
  slot.number.store(started_);
  queue_->pushed.NotifyAll();
}

bool Worker::TryBorrow() {
  if (queue_->finished.load() != started_) return false;
  ++started_;  // A job that is never published, so the thread cannot pass it.
  return true;
}

void Worker::EndBorrow() {
  const uint64_t borrowed = ++queue_->finished;
  if (queue_->IsPublished(borrowed + 1)) queue_->pushed.NotifyAll();
  queue_->progressed.NotifyAll();
}

}  // namespace pardev::internal
