#include "python/src/core/run.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/first_error.h"
#include "device_thread/stopwatch.h"
#include "parallel_device/execution_state.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/layout.h"
#include "python/src/core/overlap.h"
#include "python/src/core/replica.h"
#include "python/src/core/replica_thread.h"
#include "python/src/core/session.h"

namespace pardev::python {
namespace {

// How long the caller waits for replicas that have been asked to stop, and
// then again for those that have been interrupted.
constexpr absl::Duration kGrace = absl::Milliseconds(200);

// Makes a Stopwatch expect a reading after each slice of a wait.
constexpr absl::Duration kStopwatchScale = absl::Milliseconds(500);

// Times a wait that goes on until nothing has happened for kGrace.
class Activity {
 public:
  // Call after each slice of the wait.
  bool HasEnded(bool active) {
    elapsed_ = stopwatch_.Elapsed();
    // By the plain clock, since a long wait for the GIL looks like a stop.
    const internal::Clock::time_point now = internal::Clock::now();
    if (active) last_active_ = now;
    return absl::FromChrono(now - last_active_) >= kGrace;
  }

  absl::Duration elapsed() const { return elapsed_; }

 private:
  internal::Stopwatch stopwatch_{kStopwatchScale};
  absl::Duration elapsed_;
  internal::Clock::time_point last_active_ = internal::Clock::now();
};

absl::Status ShutdownError() {
  return absl::FailedPreconditionError("the interpreter is shutting down");
}

// One call of run. The GIL guards it.
class Run : public std::enable_shared_from_this<Run> {
 public:
  // Never destroyed, since threads may outlive the interpreter.
  static std::set<Run*>& All() {
    static auto* const runs = new std::set<Run*>;
    return *runs;
  }

  Run(const Session& session, nb::handle function, absl::Duration timeout)
      : timeout_(timeout),
        session_(session.shared_from_this()),
        function_(nb::borrow(function)),
        replicas_(session.device().size()),
        overlaps_(session.device().first_rank(), session.device().size()),
        layouts_(session.device()) {
    All().insert(this);
  }
  ~Run() { All().erase(this); }

  // The only method that is called without the GIL.
  absl::Status OnReplica(Replica& replica) {
    if (Py_IsInitialized() == 0) return ShutdownError();
    session_->MarkOwnThread();
    const ReplicaGil gil;
    if (exiting_) return ShutdownError();
    state_ = internal::ExecutionState::Current();
    const nb::object argument =
        nb::cast(PyReplica(replica, session_->device(), overlaps_, layouts_));
    const absl::Status status = internal::CatchExceptions(
        [&] { return Try(replica.local_rank(), argument); });
    nb::inst_ptr<PyReplica>(argument)->Close(status);
    return status;
  }

  // The execution's first error so far. Its Pending must be alive.
  absl::Status status() const {
    return state_ == nullptr ? absl::OkStatus() : state_->status();
  }

  // Gets the running replicas out of Python code that ignores a stop request,
  // and waits for those that clean up. One that is asleep or in native code
  // leaves when it comes back. Throws what a signal's handler raises.
  void Stop(const Pending& pending) {
    pending.Cancel();
    absl::Cleanup force = [this] { Force(); };
    Activity quiet;
    bool ended = pending.Await([&] { return quiet.HasEnded(false); });
    Activity cleaning;
    ended = ended || pending.Await([&] {
      return cleaning.HasEnded(Interrupt()) || cleaning.elapsed() > timeout_;
    });
    if (ended || cleaning.elapsed() <= timeout_) std::move(force).Cancel();
  }

  // Cancels it because the interpreter is about to shut down.
  void BeginExit() {
    if (session_->forked()) return;
    exiting_ = true;
    if (IsRunning()) session_->device().CancelAll();
  }
  bool exiting() const { return exiting_; }

  // Waits for the replicas that clean up, and for those that compute in native
  // code, which may not survive the interpreter and its libraries.
  void AwaitExit() {
    if (!exiting_ || !IsRunning()) return;
    Activity activity;
    const auto nap = [](absl::Duration slice) {
      absl::SleepFor(slice);
      return false;
    };
    Await(nap, [&] {
      bool active = Interrupt();
      for (const Slot& slot : replicas_) {
        active |= slot.thread != nullptr && slot.thread->IsInNativeWork();
      }
      return !IsRunning() || activity.HasEnded(active) ||
             activity.elapsed() > timeout_;
    });
  }

  // None if it is a mere cancellation, of which `failure` is the cause.
  std::optional<nb::python_error> TakeException(const absl::Status& failure) {
    if (!exception_ || internal::Outranks(failure, exception_status_)) {
      return std::nullopt;
    }
    const ParallelDevice& device = session_->device();
    const nb::str note = ToStr(
        absl::StrCat("pardev: raised on rank ", device.first_rank() + raiser_,
                     " (", device.replica_devices()[raiser_]->name(), ")"));
    std::optional<nb::python_error> taken =
        std::exchange(exception_, std::nullopt);
    CallHelper("add_note", {taken->value().ptr(), note.ptr()});
    return taken;
  }

  nb::list Results() const {
    nb::list results;
    for (const Slot& slot : replicas_) results.append(slot.result);
    return results;
  }

 private:
  struct Slot {
    ReplicaThread* thread = nullptr;  // While it is inside the function.
    nb::object result;
  };

  bool IsRunning() const {
    return std::ranges::any_of(
        replicas_, [](const Slot& slot) { return slot.thread != nullptr; });
  }

  absl::Status Try(int local_rank, nb::handle argument) {
    try {
      Invoke(local_rank, argument);
      return absl::OkStatus();
    } catch (nb::python_error& error) {
      const absl::Status status = StatusOf(error);
      if (internal::Outranks(status, exception_status_)) {
        exception_status_ = status;
        raiser_ = local_rank;
        exception_.emplace(std::move(error));
      }
      return status;
    }
  }

  void Invoke(int local_rank, nb::handle argument) {
    Slot& slot = replicas_[local_rank];
    ReplicaThread thread(local_rank);
    slot.thread = &thread;
    const absl::Cleanup leave = [&] { slot.thread = nullptr; };
    slot.result = Call(function_, {argument.ptr()});
  }

  // Interrupts each replica once, but not while it cleans up. True if one does.
  bool Interrupt() const {
    bool cleaning_up = false;
    for (const Slot& slot : replicas_) {
      if (slot.thread == nullptr) continue;
      if (!forced_ && slot.thread->IsCleaningUp()) {
        cleaning_up = true;
      } else if (!slot.thread->interrupted()) {
        slot.thread->Interrupt();
      }
    }
    return cleaning_up;
  }

  // Interrupts those that clean up too.
  void Force() {
    forced_ = true;
    for (const Slot& slot : replicas_) {
      if (slot.thread != nullptr) slot.thread->Interrupt();
    }
  }

  absl::Duration timeout_;
  // Shared, since Ctrl-C can leave a run to start after its caller has gone.
  std::shared_ptr<const Session> session_;
  nb::object function_;
  std::vector<Slot> replicas_;
  OverlapCheck overlaps_;
  LayoutAgreement layouts_;
  const internal::ExecutionState* state_ = nullptr;
  std::optional<nb::python_error> exception_;
  absl::Status exception_status_;
  int raiser_ = 0;  // The local rank that raised exception_.
  bool forced_ = false;
  bool exiting_ = false;
};

// Returns false if the execution has failed, and some replica is still running
// after `timeout`. A replica that let it time out has had that long already,
// and cancel_all ends the wait too.
bool AwaitReplicas(const Pending& pending, const Run& run,
                   absl::Duration timeout) {
  const Session& session = *pending.session();
  const uint64_t cancellations = session.cancellations();
  internal::Stopwatch since_failure(kStopwatchScale);
  return pending.Await([&] {
    const absl::Status status = run.status();
    return !status.ok() &&
           (absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
            session.cancellations() != cancellations ||
            since_failure.Elapsed() > timeout);
  });
}

// None, unless a draw from PyTorch's generator would call for a warning.
nb::object WatchGenerator(const ParallelDevice& device) {
  const auto on_cpu = [](const auto& one) { return one->traits().host_memory; };
  if (std::ranges::count_if(device.replica_devices(), on_cpu) < 2) {
    return nb::none();
  }
  return CallHelper("watch_generator", {});
}

}  // namespace

nb::list RunFunction(Session& session, nb::handle function,
                     std::optional<absl::Duration> timeout) {
  if (Py_IsInitialized() == 0) Raise(ShutdownError());
  const nb::object warn_of_draws = WatchGenerator(session.device());
  const absl::Duration limit =
      timeout.value_or(session.device().options().timeout);
  const auto run = MakeSharedUnderGil<Run>(session, function, limit);
  const Pending::Handle pending = session.Start(
      timeout, [run](ParallelDevice& device, const CallOptions& options) {
        return device.StartRun(
            [run](Replica& replica) { return run->OnReplica(replica); },
            options);
      });
  bool finished = false;
  try {
    finished = AwaitReplicas(*pending, *run, limit);
  } catch (const nb::python_error&) {
    run->Stop(*pending);
    throw;
  }
  if (run->exiting()) {  // Ends a daemon thread in silence.
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }
  const absl::Status status =
      finished ? pending->Join().status() : run->status();
  // Taken before Stop, whose interruptions are not the cause.
  std::optional<nb::python_error> exception = run->TakeException(status);
  if (!finished) run->Stop(*pending);
  if (exception) throw *std::move(exception);
  RaiseIfError(status);
  if (!warn_of_draws.is_none()) Call(warn_of_draws, {});
  return run->Results();
}

void StopRunsAtExit() {
  ParkLateReplicas();
  std::vector<std::shared_ptr<Run>> runs;
  for (Run* const run : Run::All()) {
    if (auto alive = run->weak_from_this().lock())
      runs.push_back(std::move(alive));
  }
  for (const std::shared_ptr<Run>& run : runs) run->BeginExit();
  for (const std::shared_ptr<Run>& run : runs) run->AwaitExit();
}

}  // namespace pardev::python
