#include "python/src/core/session.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "device_thread/poller.h"
#include "hosts/eager/cpu/cpu_device.h"
#include "parallel_device/execution_state.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/errors.h"
#include "python/src/core/helper_thread.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {
namespace {

constexpr absl::Duration kCloseWait = absl::Seconds(1);

thread_local const Session* thread_owner = nullptr;

// Never destroyed, since their work may outlive the interpreter.
std::vector<Pending*>& Abandoned() {
  static auto* const abandoned = new std::vector<Pending*>;
  return *abandoned;
}

}  // namespace

Pending::Pending(std::shared_ptr<Session> session, Execution execution,
                 uint64_t number)
    : session_(std::move(session)),
      execution_(std::move(execution)),
      number_(number) {
  session_->pending_[number] = this;
}

Pending::~Pending() { session_->pending_.erase(number_); }

void Pending::Abandon::operator()(Pending* pending) const {
  pending->Cancel();
  if (pending->IsFinished()) {
    delete pending;
  } else {
    Abandoned().push_back(pending);
  }
}

void Pending::DeleteAbandoned() {
  std::vector<Pending*>& all = Abandoned();
  if (all.empty()) return;
  const auto done = std::ranges::partition(
      all, [](const Pending* pending) { return !pending->IsFinished(); });
  // Deleting may run Python code, which may come back here.
  const std::vector<Pending*> finished(done.begin(), done.end());
  all.erase(done.begin(), done.end());
  for (const Pending* pending : finished) delete pending;
}

bool Pending::IsFinished() const {
  // On the device's own threads, WaitFor is always true.
  return !session_->OwnsThisThread() &&
         execution_.WaitFor(absl::ZeroDuration());
}

bool Pending::Await(absl::FunctionRef<bool()> give_up) const {
  return python::Await(
      [this](absl::Duration slice) { return execution_.WaitFor(slice); },
      give_up);
}

absl::StatusOr<Tensors> Pending::Join() {
  Await([] { return false; });
  return execution_.Join();
}

std::shared_ptr<Session> Session::Create(
    std::shared_ptr<Context> context,
    const std::vector<std::string>& components,
    const ParallelDeviceOptions& options) {
  const auto create = [context, components,
                       options](const std::stop_token& /*stop*/ = {})
      -> absl::StatusOr<std::shared_ptr<ParallelDevice>> {
    std::vector<std::shared_ptr<Device>> devices;
    for (const std::string& name : components) {
      absl::StatusOr<std::shared_ptr<Device>> found = context->FindDevice(name);
      if (!found.ok()) {
        return internal::distributed::RefuseToJoin(
            options.processes, found.status(), options.timeout);
      }
      devices.push_back(*std::move(found));
    }
    return ParallelDevice::Create(std::move(devices), options);
  };
  return MakeSharedUnderGil<Session>(
      std::move(context),
      ValueOrRaise(options.processes.size() > 1
                       ? CallOnHelperThread(create, /*must_run=*/true)
                       : WithoutGil(create)));
}

Session::Session(std::shared_ptr<Context> context,
                 std::shared_ptr<ParallelDevice> device)
    : context_(std::move(context)), device_(std::move(device)) {}

Session::~Session() {
  WithoutGil([this] { device_.reset(); });
}

void Session::MarkOwnThread() const { thread_owner = this; }

bool Session::OwnsThisThread() const { return thread_owner == this; }

void Session::CheckCaller() const {
  RaiseIfError(fork_guard_.Check());
  if (!OwnsThisThread()) return;
  Raise(absl::FailedPreconditionError(
      "a parallel device cannot launch or wait from inside its own work, which "
      "would deadlock; use the replica's execute and collectives"));
}

// An execution that nobody joins must not keep the device from being idle.
void Session::ForgetFinished() {
  Pending::DeleteAbandoned();
  while (!pending_.empty()) {
    const Pending* const oldest = pending_.begin()->second;
    if (oldest == nullptr || !oldest->IsFinished()) return;
    pending_.erase(pending_.begin());
  }
}

bool Session::IsIdle() {
  ForgetFinished();
  return pending_.empty() && !spans_processes();
}

absl::StatusOr<Tensors> Session::CallWhileIdle(
    absl::FunctionRef<absl::StatusOr<Tensors>()> call) {
  ++idle_calls_;
  return WithoutGil([&] {
    const absl::Cleanup leave = [this] { --idle_calls_; };
    return call();
  });
}

Pending::Handle Session::Start(std::optional<absl::Duration> timeout,
                               Starter start) {
  CheckCaller();
  ForgetFinished();
  const uint64_t number = ++started_;
  pending_.emplace(number, nullptr);
  absl::Cleanup withdraw = [&] { pending_.erase(number); };
  const bool has_room = std::cmp_less(number - pending_.begin()->first,
                                      device_->options().max_pending);
  const auto start_with = [timeout, start = std::move(start),
                           self = shared_from_this()](std::stop_token stop) {
    // Another thread's idle call must not end up behind this execution.
    internal::PollUntil([&] { return self->idle_calls_.load() == 0; });
    return start(*self->device_, {timeout, std::move(stop)});
  };
  // A replica of another device that is asked to stop takes this work with it.
  const std::stop_token outer = internal::ExecutionState::CurrentStopToken();
  Execution execution = has_room || outer.stop_possible()
                            ? WithoutGil([&] { return start_with(outer); })
                            : CallOnHelperThread(start_with, spans_processes());
  std::move(withdraw).Cancel();
  return Pending::Handle(
      new Pending(shared_from_this(), std::move(execution), number));
}

void Session::CancelAll() {
  ++cancellations_;
  device_->CancelAll();
}

void Session::EmptyCache() const {
  const GilRelease release;
  for (const std::shared_ptr<Device>& device : device_->replica_devices()) {
    if (auto* cpu = dynamic_cast<internal::CpuDevice*>(device.get()))
      cpu->EmptyCache();
  }
}

void Session::Close() {
  if (forked()) return;
  CancelAll();
  internal::Poller poller(internal::Poller::Spin::kNever);
  ForgetFinished();
  if (!pending_.empty()) {
    Await([&](absl::Duration /*slice*/) { return !poller.Pause(kCloseWait); },
          [this] {
            ForgetFinished();
            return pending_.empty();
          });
  }
  EmptyCache();
  if (pending_.empty()) {
    RaiseIfError(WithoutGil([this] { return device_->Synchronize(); }));
  }
}

void Session::Synchronize() {
  CheckCaller();
  const auto synchronize =
      [self = shared_from_this()](const std::stop_token& /*stop*/ = {}) {
        return self->device_->Synchronize();
      };
  // Only the main thread gets signals, and a replica's has a stop token.
  RaiseIfError(thread_owner == nullptr
                   ? CallOnHelperThread(synchronize, /*must_run=*/false)
                   : WithoutGil(synchronize));
}

}  // namespace pardev::python
