#include "python/src/core/run.h"

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "parallel_device/launch.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/overlap.h"
#include "python/src/core/replica.h"
#include "python/src/core/session.h"

namespace pardev::python {
namespace {

using internal::Clock;
using ThreadId = decltype(PyThread_get_thread_ident());

// How long the caller waits for replicas that have been asked to stop, and
// then again for those that have been interrupted.
constexpr absl::Duration kGrace = absl::Milliseconds(200);

absl::Status ShutdownError() {
  return absl::FailedPreconditionError("the interpreter is shutting down");
}

// One call of run. The GIL guards it.
class Run {
 public:
  Run(const Session& session, nb::handle function)
      : session_(session.shared_from_this()),
        function_(nb::borrow(function)),
        replicas_(session.device().size()),
        overlaps_(session.device().first_rank(), session.device().size()) {}

  // The only method that is called without the GIL.
  absl::Status OnReplica(Replica& replica) {
    if (Py_IsInitialized() == 0) return ShutdownError();
    session_->MarkOwnThread();
    const ReplicaGil gil;
    launch_ = internal::Launch::Current();
    const nb::object argument =
        nb::cast(PyReplica(replica, session_->device(), overlaps_));
    const absl::Cleanup close = [&] {
      nb::inst_ptr<PyReplica>(argument)->Close();
    };
    try {
      Invoke(replicas_[replica.local_rank()], argument);
      return absl::OkStatus();
    } catch (nb::python_error& error) {
      const absl::Status status = StatusOf(error);
      if (internal::Outranks(status, exception_status_)) {
        exception_status_ = status;
        exception_.emplace(std::move(error));
      }
      return status;
    }
  }

  // The execution's first error so far. Its Pending must be alive.
  absl::Status status() const {
    return launch_ == nullptr ? absl::OkStatus() : launch_->status();
  }

  // Gets the running replicas out of Python code that ignores a stop request.
  // One that is asleep or in native code leaves when it comes back.
  void Stop(const Pending& pending) const {
    pending.Cancel();
    if (pending.WaitFor(kGrace)) return;
    for (const Slot& slot : replicas_) {
      if (slot.thread) {
        PyThreadState_SetAsyncExc(*slot.thread, PyExc_KeyboardInterrupt);
      }
    }
    pending.WaitFor(kGrace);
  }

  // None if it is a mere cancellation, of which `failure` is the cause.
  std::optional<nb::python_error> TakeException(const absl::Status& failure) {
    if (internal::Outranks(failure, exception_status_)) return std::nullopt;
    return std::exchange(exception_, std::nullopt);
  }

  nb::list Results() const {
    nb::list results;
    for (const Slot& slot : replicas_) results.append(slot.result);
    return results;
  }

 private:
  struct Slot {
    std::optional<ThreadId> thread;  // While it is inside the function.
    nb::object result;
  };

  void Invoke(Slot& slot, nb::handle argument) {
    slot.thread = PyThread_get_thread_ident();
    const absl::Cleanup leave = [&] {
      // An interruption that comes too late must not hit the next run.
      if (launch_->failed()) PyThreadState_SetAsyncExc(*slot.thread, nullptr);
      slot.thread.reset();
    };
    slot.result = Call(function_, {argument.ptr()});
  }

  // Shared, since Ctrl-C can leave a run to start after its caller has gone.
  std::shared_ptr<const Session> session_;
  nb::object function_;
  std::vector<Slot> replicas_;
  OverlapCheck overlaps_;
  const internal::Launch* launch_ = nullptr;
  std::optional<nb::python_error> exception_;
  absl::Status exception_status_;
};

// Returns false if the execution has failed, and some replica is still running
// after `timeout`. A replica that let it time out has had that long already,
// and cancel_all ends the wait too.
bool AwaitReplicas(const Pending& pending, const Run& run,
                   absl::Duration timeout) {
  const Session& session = *pending.session();
  const uint64_t cancellations = session.cancellations();
  std::optional<Clock::time_point> failed_since;
  return pending.Await([&] {
    const absl::Status status = run.status();
    if (status.ok()) return false;
    failed_since = failed_since.value_or(Clock::now());
    return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
           session.cancellations() != cancellations ||
           absl::FromChrono(Clock::now() - *failed_since) > timeout;
  });
}

}  // namespace

nb::list RunFunction(Session& session, nb::handle function,
                     std::optional<absl::Duration> timeout) {
  if (Py_IsInitialized() == 0) Raise(ShutdownError());
  const auto run = MakeSharedUnderGil<Run>(session, function);
  const Pending::Handle pending = session.Start(
      timeout, [run](ParallelDevice& device, const CallOptions& options) {
        return device.StartRun(
            [run](Replica& replica) { return run->OnReplica(replica); },
            options);
      });
  absl::Cleanup stop = [&] { run->Stop(*pending); };
  absl::Status status;
  if (AwaitReplicas(*pending, *run,
                    timeout.value_or(session.device().options().timeout))) {
    std::move(stop).Cancel();
    status = pending->Join().status();
  } else {
    status = run->status();
  }
  // Taken before Stop, whose interruptions are not the cause.
  if (std::optional<nb::python_error> exception = run->TakeException(status)) {
    throw *std::move(exception);
  }
  RaiseIfError(status);
  return run->Results();
}

}  // namespace pardev::python
