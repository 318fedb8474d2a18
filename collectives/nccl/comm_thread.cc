#include "collectives/nccl/comm_thread.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/launch_order.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/work_tracker.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "device_thread/poller.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

// The thread's loop, and what it shares with the callers.
class CommThread::Owner {
 public:
  enum class Stage : uint8_t { kConnecting, kIdle, kEnqueuing, kEnded };

  explicit Owner(Config settings)
      : config(std::move(settings)),
        teardown_limit(
            std::clamp(config.timeout, absl::Seconds(2), absl::Seconds(10))) {}

  // The thread's whole life.
  void Run() {
    const absl::Status status = CatchExceptions([&]() -> absl::Status {
      PARDEV_RETURN_IF_ERROR(Connect());
      PARDEV_RETURN_IF_ERROR(Bind());
      return Finalize();
    });
    if (!status.ok()) {
      tracker().Fail(status).IgnoreError();
      if (communicator_ != nullptr) nccl().abort(communicator_);
    }
    EndTrial();
    Enter(Stage::kEnded);
  }

  // For callers. Blocks while the stage is `current`.
  absl::Status AwaitEndOf(Stage current, Deadline& deadline) {
    const auto moved_on = [&] { return stage.load() != current; };
    for (bool first = true; !progress.Wait(moved_on, kPollInterval, first);
         first = false) {
      PARDEV_RETURN_IF_ERROR(tracker().status());
      PARDEV_RETURN_IF_ERROR(deadline.Check(label()));
    }
    return tracker().status();
  }

  void AwaitEnd() {
    progress.Wait([&] { return stage.load() == Stage::kEnded; }, teardown_limit,
                  /*may_spin=*/false);
  }

  WorkTracker& tracker() const { return *config.tracker; }
  absl::string_view label() const { return tracker().label(config.local_rank); }
  Notifier& requests() const { return tracker().notifier(config.local_rank); }

  const Config config;
  const absl::Duration teardown_limit;
  // A caller may change it from kIdle to kEnqueuing, with these two set.
  std::atomic<Stage> stage = Stage::kConnecting;
  std::vector<Operation> operations;
  std::shared_ptr<cuda::Stream> stream;
  std::atomic<bool> closing = false;
  Notifier progress;

 private:
  const Library& nccl() const { return *config.library; }

  void Enter(Stage next) {
    stage.store(next);
    progress.NotifyAll();
  }

  absl::Status Check(ncclResult_t result, absl::string_view doing) const {
    if (result == ncclSuccess) return absl::OkStatus();
    return WithContext(nccl().Check(result, doing), label());
  }

  ncclResult_t State() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = nccl().get_async_error(communicator_, &state);
    return result == ncclSuccess ? state : result;
  }

  using Interrupt = absl::FunctionRef<absl::Status()>;

  // Polls until the call that gave `result` is no longer in progress, or until
  // the tracker fails or `interrupt` gives an error.
  absl::Status Settle(ncclResult_t result, absl::string_view doing,
                      Interrupt interrupt) {
    if (result != ncclSuccess && result != ncclInProgress) {
      return Check(result, doing);
    }
    absl::Status status;
    PollUntil([&] {
      result = State();
      if (result != ncclInProgress) return true;
      status = tracker().failed() ? tracker().status() : interrupt();
      return !status.ok();
    });
    return status.ok() ? Check(result, doing) : status;
  }

  absl::Status Connect() {
    PARDEV_RETURN_IF_ERROR(cuda::MakeCurrent(config.gpu));
    // Before the ranks meet in NCCL. Later, an allocation could wait for a
    // peer's trial, which waits for this rank's.
    if (config.size > 1) PARDEV_RETURN_IF_ERROR(PrepareTrial());
    ncclConfig_t options = NCCL_CONFIG_INITIALIZER;
    options.blocking = 0;
    // Longer than a short call may wait, or it might never get to the end.
    Deadline deadline = Deadline::ForPeers(
        nullptr, std::max(config.timeout, absl::Minutes(2)), "connecting");
    const auto interrupt = [&] {
      return closing.load() ? absl::CancelledError("shut down")
                            : deadline.Check(label());
    };
    PARDEV_RETURN_IF_ERROR(
        Settle(nccl().init_rank(&communicator_, config.size, config.id,
                                config.rank, &options),
               "connecting", interrupt));
    return config.size == 1 ? absl::OkStatus() : RunTrial(interrupt);
  }

  absl::Status PrepareTrial() {
    PARDEV_ASSIGN_OR_RETURN(trial_stream_, cuda::Stream::Create(config.gpu));
    PARDEV_ASSIGN_OR_RETURN(trial_byte_,
                            cuda::Buffer::Allocate(*trial_stream_, 1));
    return cuda::Fill(*trial_stream_, trial_byte_.get(), 0, 1);
  }

  // Nobody reads the result, so the tracker need not know of it. It ends only
  // once every rank has launched it, and so has taken a ticket.
  absl::Status RunTrial(Interrupt interrupt) {
    void* const byte = trial_byte_.get();
    std::optional<LaunchOrder::Ticket> ticket;
    if (config.launch_order != nullptr) {
      PARDEV_RETURN_IF_ERROR(
          ticket.emplace(*config.launch_order).Await(interrupt));
      PARDEV_RETURN_IF_ERROR(ticket->Follow(*trial_stream_));
    }
    PARDEV_RETURN_IF_ERROR(trial_stream_->Lend().status());
    PARDEV_RETURN_IF_ERROR(Launch({{CallKind::kAllReduce, byte, byte, 1}},
                                  *trial_stream_, "connecting", interrupt));
    trial_stream_->Reclaim();
    if (ticket) {
      // If the trial is given up, its kernel outlasts the ticket.
      PARDEV_ASSIGN_OR_RETURN(cuda::Mark end, trial_stream_->MarkEnd());
      ticket->Lead(*trial_stream_, std::move(end));
    }
    PARDEV_RETURN_IF_ERROR(
        trial_stream_->Synchronize(absl::InfiniteDuration(), [&] {
          PARDEV_RETURN_IF_ERROR(tracker().status());
          PARDEV_RETURN_IF_ERROR(Check(State(), "connecting"));
          return interrupt();
        }));
    EndTrial();
    return absl::OkStatus();
  }

  // Only once NCCL can launch nothing more there.
  void EndTrial() {
    if (trial_stream_ != nullptr) trial_stream_->Reclaim();
    trial_byte_ = {};
    trial_stream_ = nullptr;
  }

  // Returns OK when it is time to close.
  absl::Status Bind() {
    Enter(Stage::kIdle);
    bool is_watching = false;
    const auto needed = [&] {
      return stage.load() == Stage::kEnqueuing || closing.load() ||
             tracker().failed() ||
             (!is_watching && tracker().IsBusy(config.local_rank));
    };
    Clock::time_point reviewed = Clock::now();
    bool just_served = false;
    while (true) {
      is_watching = tracker().IsBusy(config.local_rank);
      requests().Wait(needed,
                      is_watching ? kPollInterval : absl::InfiniteDuration(),
                      /*may_spin=*/just_served);
      PARDEV_RETURN_IF_ERROR(tracker().status());
      just_served = stage.load() == Stage::kEnqueuing;
      if (just_served) {
        PARDEV_RETURN_IF_ERROR(Launch(operations, *stream, "moving data",
                                      [] { return absl::OkStatus(); }));
        Enter(Stage::kIdle);
      } else if (closing.load()) {
        return absl::OkStatus();
      }
      const Clock::time_point now = Clock::now();
      if (absl::FromChrono(now - reviewed) < kPollInterval) continue;
      reviewed = now;
      PARDEV_RETURN_IF_ERROR(Check(State(), "moving data"));
      tracker().Review(config.local_rank);
    }
  }

  absl::Status Launch(absl::Span<const Operation> group, cuda::Stream& target,
                      absl::string_view doing, Interrupt interrupt) {
    const auto permit = cuda::PermitCollective();
    return Settle(Issue(nccl(), group, communicator_, target.get()), doing,
                  interrupt);
  }

  absl::Status Finalize() {
    Deadline deadline =
        Deadline::ForPeers(nullptr, teardown_limit, "shutting down");
    const auto interrupt = [&] { return deadline.Check(label()); };
    PARDEV_RETURN_IF_ERROR(
        Settle(nccl().finalize(communicator_), "shutting down", interrupt));
    // NCCL frees memory here, which would deadlock with a call that another
    // communicator has launched on only some of its GPUs.
    std::optional<LaunchOrder::Ticket> ticket;
    if (config.launch_order != nullptr) {
      PARDEV_RETURN_IF_ERROR(
          ticket.emplace(*config.launch_order).Await(interrupt));
    }
    nccl().destroy(std::exchange(communicator_, nullptr));
    return absl::OkStatus();
  }

  ncclComm_t communicator_ = nullptr;
  std::shared_ptr<cuda::Stream> trial_stream_;
  cuda::Buffer trial_byte_;
};

CommThread::CommThread(std::shared_ptr<Owner> owner,
                       std::unique_ptr<DeviceThread> thread)
    : owner_(std::move(owner)), thread_(std::move(thread)) {}

absl::StatusOr<std::unique_ptr<CommThread>> CommThread::Create(
    const Config& config) {
  auto owner = std::make_shared<Owner>(config);
  PARDEV_ASSIGN_OR_RETURN(
      std::unique_ptr<DeviceThread> thread,
      DeviceThread::Create({.name = absl::StrCat("pardev:nccl", config.rank)}));
  PARDEV_RETURN_IF_ERROR(thread->StartExecute([owner](const std::stop_token&) {
    owner->Run();
    return absl::OkStatus();
  }));
  return std::unique_ptr<CommThread>(
      new CommThread(std::move(owner), std::move(thread)));
}

CommThread::~CommThread() {
  if (fork_guard_.forked()) {
    Abandon(std::move(owner_));
    return;
  }
  ShutDown();
  // Time to finalize, and then to abort. It runs for all comm threads at once.
  const absl::Duration left = (2 * owner_->teardown_limit) -
                              absl::FromChrono(Clock::now() - closed_at_);
  if (!thread_->Join(std::max(left, kPollInterval)).ok()) {
    // Or else it might keep its place in the launch order for ever.
    owner_->tracker()
        .Fail(absl::DeadlineExceededError("NCCL did not shut down"))
        .IgnoreError();
    Abandon(std::move(thread_));
  }
}

absl::Status CommThread::AwaitConnection(Deadline deadline) {
  return owner_->AwaitEndOf(Owner::Stage::kConnecting, deadline);
}

void CommThread::Submit(absl::Span<const Operation> operations,
                        cuda::Stream& stream) {
  // Otherwise the tracker has failed, which AwaitEnqueued reports.
  if (owner_->stage.load() != Owner::Stage::kIdle) return;
  const absl::Status status = CatchExceptions([&] {
    owner_->operations.assign(operations.begin(), operations.end());
    if (owner_->stream.get() != &stream) {
      owner_->stream = stream.shared_from_this();
    }
    PARDEV_ASSIGN_OR_RETURN(cuda::Mark start, stream.Lend());
    borrowed_ = &stream;
    owner_->tracker().RecordStart(owner_->config.local_rank, std::move(start));
    return absl::OkStatus();
  });
  if (!status.ok()) {
    owner_->tracker().Fail(status).IgnoreError();
    return;
  }
  Owner::Stage idle = Owner::Stage::kIdle;
  owner_->stage.compare_exchange_strong(idle, Owner::Stage::kEnqueuing);
  owner_->requests().NotifyAll();
}

absl::Status CommThread::AwaitEnqueued(Deadline deadline) {
  const absl::Cleanup reclaim = [this] {
    if (borrowed_ != nullptr) std::exchange(borrowed_, nullptr)->Reclaim();
  };
  absl::Status status = owner_->AwaitEndOf(Owner::Stage::kEnqueuing, deadline);
  if (status.ok()) return status;
  status = owner_->tracker().Fail(status);
  // Until the abort, NCCL could still launch work on the caller's buffers.
  owner_->AwaitEnd();
  return status;
}

void CommThread::AwaitAbort(cuda::Stream& stream) {
  owner_->AwaitEnd();
  stream.Drain(owner_->teardown_limit).IgnoreError();
}

void CommThread::ShutDown() {
  if (fork_guard_.forked() || owner_->closing.load()) return;
  WorkTracker& tracker = owner_->tracker();
  Deadline deadline = Deadline::ForPeers(nullptr, owner_->teardown_limit,
                                         "the work left at shutdown");
  PollUntil([&] {
    tracker.Review(owner_->config.local_rank);
    if (!tracker.IsBusy(owner_->config.local_rank)) return true;
    const absl::Status status = deadline.Check(owner_->label());
    if (!status.ok()) tracker.Fail(status).IgnoreError();
    return false;
  });
  closed_at_ = Clock::now();
  owner_->closing.store(true);
  owner_->requests().NotifyAll();
}

}  // namespace pardev::internal::nccl
