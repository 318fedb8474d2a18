#include "device_thread/thread.h"

#include <pthread.h>

#include <cerrno>
#include <cstddef>
#include <exception>
#include <future>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "device_thread/topology.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

constexpr size_t kMaxThreadNameLength = 15;

using ThreadBody = absl::AnyInvocable<void()>;

absl::StatusOr<pthread_t> Spawn(const ThreadOptions& options, ThreadBody body) {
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

absl::Status SetUpThisThread(const ThreadOptions& options) {
  // In a library from dlopen, the first exception of a thread allocates, and
  // aborts if it cannot. So let that not be a std::bad_alloc.
  [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
  if (!options.name.empty()) {
    pthread_setname_np(pthread_self(),
                       options.name.substr(0, kMaxThreadNameLength).c_str());
  }
  return PlaceThisThread(options.cpus, options.numa_node);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Thread>> Thread::Start(
    const ThreadOptions& options, ThreadBody body) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> placed = promise.get_future();
  auto run = [options, body = std::move(body),
              promise = std::move(promise)]() mutable {
    const absl::Status status =
        CatchExceptions([&] { return SetUpThisThread(options); });
    promise.set_value(status);
    if (status.ok()) body();
  };
  PARDEV_ASSIGN_OR_RETURN(const pthread_t handle,
                          Spawn(options, std::move(run)));
  std::unique_ptr<Thread> thread(new Thread(handle));
  PARDEV_RETURN_IF_ERROR(placed.get());
  return thread;
}

Thread::~Thread() {
  if (IsCurrent()) {
    pthread_detach(handle_);
  } else {
    pthread_join(handle_, nullptr);
  }
}

}  // namespace pardev::internal
