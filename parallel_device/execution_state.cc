#include "parallel_device/execution_state.h"

#include <algorithm>
#include <atomic>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/replica_stream.h"
#include "collectives/distributed/coordinator.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "parallel_device/launcher.h"
#include "parallel_device/task.h"
#include "parallel_device/tracer.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::internal {
namespace {

thread_local const ExecutionState* current_execution = nullptr;

}  // namespace

ExecutionState::ExecutionState(Launcher& launcher, Task& task,
                               absl::Duration timeout,
                               const ExecutionState* parent)
    : unfinished_(launcher.size()),
      stages_(launcher.size()),
      launcher_(launcher),
      task_(task),
      timeout_(timeout),
      parent_(parent) {
  if (launcher.tracer() != nullptr) created_ = Clock::now();
}

// Not inline, or ThreadSanitizer loses the frame that its suppression for
// absl::Status names.
ExecutionState::~ExecutionState() = default;

const ExecutionState* ExecutionState::Current() { return current_execution; }

std::stop_token ExecutionState::CurrentStopToken() {
  return current_execution != nullptr ? current_execution->stop_token_
                                      : std::stop_token();
}

bool ExecutionState::IsAncestorOfCaller() const {
  const ExecutionState* state = current_execution;
  while (state != nullptr && state != this) state = state->parent_;
  return state != nullptr;
}

absl::Status ExecutionState::CheckCallerIsOutside(const Launcher* launcher) {
  const ExecutionState* state = current_execution;
  while (state != nullptr && &state->launcher_ != launcher) {
    state = state->parent_;
  }
  if (state == nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a parallel device cannot launch or wait from inside its own work, which "
      "would deadlock; use the Replica's Execute and collectives");
}

void ExecutionState::RunReplica(int rank) {
  Stage queued = Stage::kQueued;
  if (!stages_[rank].compare_exchange_strong(queued, Stage::kRunning)) return;
  Tracer* const tracer = launcher_.tracer();
  const Clock::time_point start = tracer != nullptr ? Clock::now() : created_;

  const ExecutionState* const outer = std::exchange(current_execution, this);
  Replica replica(*this, launcher_.first_rank() + rank, rank);
  const FloatMode own_mode = FloatMode::Current();
  if (own_mode != float_mode_) float_mode_.Apply();
  const absl::Status status = CatchExceptions([&] {
    if (ReplicaStream* const stream = launcher_.stream(rank)) {
      // A round's start may abort work that an earlier one left on the stream.
      if (spans_processes() && !attached()) launcher_.AwaitAttached(*this);
      stream->BeginWork(std::max(timeout_, launcher_.timeout()), stop_token_);
    }
    return task_.RunReplica(replica);
  });
  current_execution = outer;
  if (FloatMode::Current() != own_mode) own_mode.Apply();
  if (fork_guard_.forked()) return;  // The work forked; this is the child.

  if (tracer != nullptr) {
    tracer->OnOp(rank, task_.name(), created_, start, status);
  }
  FailReplica(rank, status);
  if (const CommunicatorSet* const comms = CommunicatorsInUse()) {
    replica.CancelDropped();
    comms->endpoints[rank]->FinishAsynchronous();
    replica.Finish();
    FailReplica(rank, absl::OkStatus());  // In case a started call has failed.
  }
  stages_[rank].store(Stage::kReturned);
  if (CommunicatorSet* const comms = comms_.load())
    comms->group->Leave(rank, number_);
  if (spans_processes()) Commit();
  Release(1);
}

void ExecutionState::JoinRound(distributed::Coordinator& coordinator) {
  coordinator_.store(&coordinator);
  // Either FailWith has seen the coordinator, or its failure is seen here.
  if (failed()) coordinator.Fail(number_, status());
}

// For a replica that has returned. The last waits for the other processes,
// whose decision stands even against a cancellation here.
void ExecutionState::Commit() {
  const absl::Status outcome = CatchExceptions([&] {
    // Only an attached execution shows them who has returned.
    if (!attached() && !failed()) launcher_.AwaitAttached(*this);
    if (++returned_ < launcher_.size() || failed()) return absl::OkStatus();
    // Before the vote, so that results which do not fit fail every process.
    PARDEV_RETURN_IF_ERROR(task_.PackResults());
    PARDEV_RETURN_IF_ERROR(launcher_.EndRound());
    error_.Dismiss();
    return absl::OkStatus();
  });
  if (!outcome.ok()) FailFromCoordinator(outcome);
}

void ExecutionState::CheckRemoteFailure(bool poll) {
  // The count keeps the transport from being called once the caller has gone
  // on.
  if (!spans_processes() || !Hold()) return;
  const absl::Status status = CatchExceptions([&] {
    if (poll) coordinator_.load()->Poll();
    return coordinator_.load()->StatusOf(number_);
  });
  if (!status.ok()) FailFromCoordinator(status);
  Release(1);
}

// Takes a count, unless finished.
bool ExecutionState::Hold() {
  int unfinished = unfinished_.load();
  do {
    if (unfinished == 0) return false;
  } while (!unfinished_.compare_exchange_weak(unfinished, unfinished + 1));
  return true;
}

template <typename MakeError>
void ExecutionState::FailWith(MakeError make_error) {
  // Holding a count keeps the next execution off the communicators aborted
  // here.
  if (fork_guard_.forked() || !Hold()) return;

  const absl::Status error = CatchExceptions(make_error);
  error_.Record(error).IgnoreError();
  if (distributed::Coordinator* const coordinator = coordinator_.load()) {
    // If the others cannot be told, they time out.
    CatchExceptions([&] {
      coordinator->Fail(number_, error);
      return absl::OkStatus();
    }).IgnoreError();
  }
  AbortCollectives();
  int skipped = 0;
  for (std::atomic<Stage>& stage : stages_) {
    Stage queued = Stage::kQueued;
    if (stage.compare_exchange_strong(queued, Stage::kSkipped)) ++skipped;
  }
  // Stop callbacks count as this execution's work, since it waits for them.
  const ExecutionState* const outer = std::exchange(current_execution, this);
  stop_source_.request_stop();
  current_execution = outer;
  Release(skipped + 1);
}

void ExecutionState::Fail(const absl::Status& error) {
  FailWith([&] { return error; });
}

void ExecutionState::FailFromCoordinator(const absl::Status& error) {
  FailWith([&] { return WithName(error); });
}

// Another process may have added the name already.
absl::Status ExecutionState::WithName(const absl::Status& error) const {
  const bool is_named =
      spans_processes() && absl::StartsWith(error.message(), task_.name());
  return is_named ? error : WithContext(error, task_.name());
}

void ExecutionState::Cancel() {
  FailWith([&] {
    return absl::CancelledError(
        absl::StrCat(task_.name(), " was cancelled", launcher_.Location()));
  });
}

void ExecutionState::Expire() {
  FailWith([&] {
    return absl::DeadlineExceededError(absl::StrCat(
        task_.name(), " timed out: no replica has returned or entered a ",
        "collective for ", absl::FormatDuration(timeout_), "; ", DescribeWait(),
        "; find what holds them up, or raise the timeout"));
  });
}

void ExecutionState::FailReplica(int rank, const absl::Status& error) {
  // A failed collective is the cause even if the replica ignored it, and its
  // message names the ranks at fault, which this one need not be.
  if (const CommunicatorSet* const comms = CommunicatorsInUse();
      comms && comms->group->aborted()) {
    FailWith([&] { return WithName(comms->group->status()); });
  }
  if (error.ok()) return;
  FailWith([&] {
    const bool names_the_op =
        absl::StartsWith(error.message(), absl::StrCat(task_.name(), ": "));
    const std::string label = launcher_.Label(rank);
    return WithContext(error, names_the_op
                                  ? label
                                  : absl::StrCat(task_.name(), " on ", label));
  });
}

std::string ExecutionState::DescribeWait() const {
  std::vector<std::string> late;
  for (int rank = 0; rank < launcher_.size(); ++rank) {
    const Stage stage = stages_[rank].load();
    if (stage != Stage::kQueued && stage != Stage::kRunning) continue;
    late.push_back(
        absl::StrCat(launcher_.Label(rank),
                     stage == Stage::kQueued ? " to finish earlier work" : ""));
  }
  if (late.empty() && spans_processes())
    late.emplace_back("the other processes");
  return absl::StrCat(
      "waiting for ", ListFirstFew(late),
      CommunicatorsInUse() != nullptr ? launcher_.LastCalls(number_) : "");
}

const CommunicatorSet* ExecutionState::CommunicatorsInUse() const {
  return uses_collectives_.load() ? comms_.load() : nullptr;
}

void ExecutionState::AbortCollectives() {
  if (const CommunicatorSet* const comms = CommunicatorsInUse()) {
    const absl::Status cause = status();
    if (!cause.ok()) comms->group->Abort(cause).IgnoreError();
  }
}

void ExecutionState::Release(int counts) {
  if (unfinished_.fetch_sub(counts) == counts) on_finished_.NotifyAll();
}

bool ExecutionState::Wait(absl::Duration timeout) {
  return on_finished_.Wait([&] { return finished(); }, timeout);
}

bool ExecutionState::Wait(absl::Duration timeout, const std::stop_token& stop) {
  std::atomic<bool> stopped = false;
  const std::stop_callback on_stop(stop, [&] {
    stopped.store(true);
    on_finished_.NotifyAll();
  });
  on_finished_.Wait([&] { return finished() || stopped.load(); }, timeout);
  return finished();
}

void ExecutionState::Attach(CommunicatorSet* comms) {
  comms_.store(comms);
  for (int rank = 0; rank < launcher_.size(); ++rank) {
    if (stages_[rank].load() == Stage::kReturned) {
      comms->group->Leave(rank, number_);
    }
  }
}

absl::StatusOr<Communicator*> ExecutionState::CommunicatorOf(int rank) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  if (!attached()) {
    if (task_.is_local()) {
      return absl::FailedPreconditionError(
          "an op that only this process runs cannot hold a collective");
    }
    stages_[rank].store(Stage::kAwaitingAttach);
    launcher_.AwaitAttached(*this);
    stages_[rank].store(Stage::kRunning);
  }
  if (!uses_collectives_.load()) uses_collectives_.store(true);
  // Either Fail has seen both the communicators and that flag, or it is seen
  // here.
  if (failed()) {
    AbortCollectives();
    return status();
  }
  CommunicatorSet& comms = *comms_.load();
  comms.endpoints[rank]->SetRound(number_, timeout_, launcher_.tracer());
  return comms.communicators[rank].get();
}

}  // namespace pardev::internal
