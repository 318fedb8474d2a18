#include "collectives/nccl/connection.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/nccl/comm_pair.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/launch_order.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/work_tracker.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "device_thread/poller.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/launch_counts.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

// Both threads poll, since waking one would cost a call microseconds.
constexpr absl::Duration kIdleInterval = absl::Milliseconds(20);
constexpr absl::Duration kQueryInterval = absl::Milliseconds(100);

// How long a new communicator waits for failed ones to free their memory.
constexpr absl::Duration kAbortTime = absl::Seconds(30);

}  // namespace

// The threads' loops, and what they share with the callers.
class Connection::Shared {
 public:
  // Only the helper leaves kTrial and kHelping for kIdle.
  enum class Stage : uint8_t { kConnecting, kTrial, kIdle, kHelping, kEnded };

  static std::shared_ptr<Shared> Create(const Config& config) {
    auto shared = std::make_shared<Shared>(config);
    const std::scoped_lock lock(All().mutex);
    std::erase_if(All().list, [](const auto& old) { return old.expired(); });
    All().list.push_back(shared);
    return shared;
  }

  explicit Shared(Config settings)
      : config(std::move(settings)),
        teardown_limit(
            std::clamp(config.timeout, absl::Seconds(2), absl::Seconds(10))),
        comms_(*config.library, label()) {}

  // The whole lives of the two threads.
  void Watch() {
    const absl::Status status = CatchExceptions([&]() -> absl::Status {
      PARDEV_RETURN_IF_ERROR(Connect());
      PARDEV_RETURN_IF_ERROR(Review());
      return Close();
    });
    if (!status.ok()) {
      Report(status);
      comms_.Abort();
    }
    stage.store(Stage::kEnded);
    progress.NotifyAll();
  }

  void Help() {
    Report(CatchExceptions([&] { return Serve(); }));
  }

  absl::Status Launch(absl::Span<const Operation> group, cuda::Stream& target,
                      absl::string_view doing = "moving data") {
    // Or else NCCL would go back to GPU 0, and make a context there.
    const cuda::DeviceScope scope(config.gpu);
    PARDEV_RETURN_IF_ERROR(scope.status());
    const auto permit = cuda::PermitCollective();
    absl::Status status = comms_.Launch(group, target.get(), doing);
    target.CountEntry();
    return status;
  }

  void Report(const absl::Status& status) const {
    if (!status.ok()) tracker().Fail(tracker().Explain(status)).IgnoreError();
  }

  void Move(Stage from, Stage to) {
    stage.compare_exchange_strong(from, to);
    progress.NotifyAll();
  }

  // For callers. Blocks until a launch may be made.
  absl::Status AwaitIdle(const Deadline& limit) {
    const auto is_idle = [&] { return stage.load() == Stage::kIdle; };
    if (is_idle()) return tracker().status();
    Deadline deadline = limit;
    for (bool first = true; !progress.Wait(is_idle, kPollInterval, first);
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
  Notifier& alarm() const { return tracker().notifier(config.local_rank); }

  const Config config;
  const absl::Duration teardown_limit;
  // A caller may change it from kIdle to kHelping, with these two set.
  std::atomic<Stage> stage = Stage::kConnecting;
  std::vector<Operation> operations;
  std::shared_ptr<cuda::Stream> stream;
  std::atomic<bool> closing = false;
  Notifier progress;

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<const Shared>> list;
  };

  static Registry& All() {
    static auto* const all = new Registry;
    return *all;
  }

  // The last rank of a process to abort frees the memory of all, which would
  // deadlock with a call that is launched on only some of the GPUs.
  static bool AnyIsAborting() {
    const std::scoped_lock lock(All().mutex);
    return std::ranges::any_of(All().list, [](const auto& weak) {
      const std::shared_ptr<const Shared> other = weak.lock();
      return other != nullptr && other->tracker().failed() &&
             other->stage.load() != Stage::kEnded;
    });
  }

  absl::Status Connect() {
    PARDEV_RETURN_IF_ERROR(cuda::MakeCurrent(config.gpu));
    // Longer than a short call may wait, or it might never get to the end.
    Deadline deadline = Deadline::ForPeers(
        nullptr, std::max(config.timeout, absl::Minutes(2)), "connecting");
    const auto interrupt = [&] {
      PARDEV_RETURN_IF_ERROR(tracker().status());
      return closing.load() ? absl::CancelledError("shut down")
                            : deadline.Check(label());
    };
    for (Poller poller; AnyIsAborting() && poller.Pause(kAbortTime);) {
      PARDEV_RETURN_IF_ERROR(interrupt());
    }
    // Before the ranks meet in NCCL. Later, an allocation could wait for a
    // peer's trial, which waits for this rank's.
    if (config.size > 1) PARDEV_RETURN_IF_ERROR(PrepareTrial());
    PARDEV_RETURN_IF_ERROR(
        comms_.Connect(config.id, config.rank, config.size, interrupt));
    Move(Stage::kConnecting, config.size > 1 ? Stage::kTrial : Stage::kIdle);
    while (!progress.Wait([&] { return stage.load() != Stage::kTrial; },
                          kPollInterval, /*may_spin=*/false)) {
      PARDEV_RETURN_IF_ERROR(comms_.CheckHealth("connecting"));
      PARDEV_RETURN_IF_ERROR(interrupt());
    }
    return absl::OkStatus();
  }

  // Returns OK when it is time to close.
  absl::Status Review() {
    const auto must_end = [&] { return closing.load() || tracker().failed(); };
    bool is_busy = false;
    while (!alarm().Wait(must_end, is_busy ? kPollInterval : kIdleInterval,
                         /*may_spin=*/false)) {
      is_busy = tracker().IsBusy(config.local_rank);
      if (!is_busy) continue;
      PARDEV_RETURN_IF_ERROR(comms_.CheckHealth("moving data"));
      tracker().Review(config.local_rank);
    }
    return tracker().status();
  }

  absl::Status Close() {
    Deadline deadline =
        Deadline::ForPeers(nullptr, teardown_limit, "shutting down");
    const auto interrupt = [&] {
      PARDEV_RETURN_IF_ERROR(tracker().status());
      return deadline.Check(label());
    };
    PARDEV_RETURN_IF_ERROR(comms_.Finalize(interrupt));
    // NCCL frees memory here, which would deadlock with a call that another
    // communicator has launched on only some of its GPUs.
    std::optional<LaunchOrder::Ticket> ticket;
    if (config.launch_order != nullptr) {
      PARDEV_RETURN_IF_ERROR(
          ticket.emplace(*config.launch_order).Await(interrupt));
    }
    comms_.Destroy();
    return absl::OkStatus();
  }

  absl::Status PrepareTrial() {
    PARDEV_ASSIGN_OR_RETURN(trial_stream_, cuda::Stream::Create(config.gpu));
    PARDEV_ASSIGN_OR_RETURN(trial_byte_,
                            cuda::Buffer::Allocate(*trial_stream_, 1));
    return cuda::Fill(*trial_stream_, trial_byte_.get(), 0, 1);
  }

  // Nobody reads the result, so the tracker need not know of it. It ends only
  // once every rank has launched it, and so has taken a ticket.
  absl::Status RunTrial() {
    void* const byte = trial_byte_.get();
    const auto interrupt = [&] { return tracker().status(); };
    std::optional<LaunchOrder::Ticket> ticket;
    if (config.launch_order != nullptr) {
      PARDEV_RETURN_IF_ERROR(
          ticket.emplace(*config.launch_order).Await(interrupt));
      PARDEV_RETURN_IF_ERROR(ticket->Follow(*trial_stream_));
    }
    PARDEV_RETURN_IF_ERROR(Launch({{CallKind::kAllReduce, byte, byte, 1}},
                                  *trial_stream_, "connecting"));
    if (ticket) {
      // If the trial is given up, its kernel outlasts the ticket.
      PARDEV_ASSIGN_OR_RETURN(const cuda::Signal end,
                              trial_stream_->SignalEnd());
      ticket->Lead(*trial_stream_, end);
    }
    return trial_stream_->Synchronize(absl::InfiniteDuration(), interrupt);
  }

  // If NCCL fails to connect, it ends the earlier kernels itself, and they
  // would pass for good.
  absl::Status LaunchFirst() {
    for (Poller poller; tracker().HasEarlierWork(config.local_rank);
         poller.Pause()) {
      PARDEV_RETURN_IF_ERROR(tracker().CheckGpu(config.local_rank));
    }
    return Launch(operations, *stream);
  }

  absl::Status Serve() {
    PARDEV_RETURN_IF_ERROR(cuda::MakeCurrent(config.gpu));
    Stage now = Stage::kConnecting;
    const auto is_needed = [&] {
      now = stage.load();
      return now != Stage::kConnecting && now != Stage::kIdle;
    };
    while (true) {
      if (!progress.Wait(is_needed, kQueryInterval, /*may_spin=*/false)) {
        PARDEV_RETURN_IF_ERROR(tracker().CheckGpu(config.local_rank));
        continue;
      }
      if (now == Stage::kEnded) return absl::OkStatus();
      PARDEV_RETURN_IF_ERROR(now == Stage::kTrial ? RunTrial() : LaunchFirst());
      Move(now, Stage::kIdle);
    }
  }

  CommPair comms_;
  std::shared_ptr<cuda::Stream> trial_stream_;
  cuda::Buffer trial_byte_;
};

Connection::Connection(std::shared_ptr<Shared> shared)
    : shared_(std::move(shared)) {}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Create(
    const Config& config) {
  PARDEV_ASSIGN_OR_RETURN(
      std::unique_ptr<DeviceThread> watcher,
      DeviceThread::Create({.name = absl::StrCat("pardev:nccl", config.rank)}));
  PARDEV_ASSIGN_OR_RETURN(
      std::unique_ptr<DeviceThread> helper,
      DeviceThread::Create({.name = absl::StrCat("pardev:help", config.rank)}));
  const std::shared_ptr<Shared> shared = Shared::Create(config);
  const auto start = [&](DeviceThread& thread, void (Shared::*life)()) {
    return thread.StartExecute([shared, life](const std::stop_token&) {
      (shared.get()->*life)();
      return absl::OkStatus();
    });
  };
  std::unique_ptr<Connection> connection(new Connection(shared));
  PARDEV_RETURN_IF_ERROR(start(*watcher, &Shared::Watch));
  connection->watcher_ = std::move(watcher);
  PARDEV_RETURN_IF_ERROR(start(*helper, &Shared::Help));
  connection->helper_ = std::move(helper);
  return connection;
}

Connection::~Connection() {
  if (fork_guard_.forked()) {
    Abandon(std::move(shared_));
    return;
  }
  ShutDown();
  for (std::unique_ptr<DeviceThread>* const thread : {&watcher_, &helper_}) {
    // Time to finalize, and then to abort. It runs for all ranks at once.
    const absl::Duration left = (2 * shared_->teardown_limit) -
                                absl::FromChrono(Clock::now() - closed_at_);
    if (*thread == nullptr ||
        (*thread)->Join(std::max(left, kPollInterval)).ok()) {
      continue;
    }
    // Or else it might keep its place in the launch order for ever.
    shared_->Report(absl::DeadlineExceededError("NCCL did not shut down"));
    Abandon(std::move(*thread));
  }
}

absl::Status Connection::AwaitConnection(const Deadline& deadline) {
  return shared_->AwaitIdle(deadline);
}

void Connection::Submit(absl::Span<const Operation> operations,
                        cuda::Stream& stream) {
  // Otherwise the tracker has failed, which AwaitEnqueued reports.
  if (shared_->stage.load() != Shared::Stage::kIdle) return;
  shared_->Report(CatchExceptions([&] {
    const size_t known = routes_.size();
    for (const Operation& operation : operations) {
      routes_.insert(RouteOf(operation));
    }
    if (routes_.size() == known) return shared_->Launch(operations, stream);
    cuda::AwaitPeerLaunches();  // NCCL allocates as it connects.
    shared_->operations.assign(operations.begin(), operations.end());
    shared_->stream = stream.shared_from_this();
    shared_->Move(Shared::Stage::kIdle, Shared::Stage::kHelping);
    return absl::OkStatus();
  }));
}

absl::Status Connection::AwaitEnqueued(const Deadline& deadline) {
  absl::Status status = shared_->AwaitIdle(deadline);
  if (status.ok()) return status;
  status = shared_->tracker().Fail(status);
  // Until the abort, NCCL could still launch work on the caller's buffers.
  shared_->AwaitEnd();
  return status;
}

void Connection::AwaitAbort(cuda::Stream& stream) {
  shared_->AwaitEnd();
  stream.Drain(shared_->teardown_limit).IgnoreError();
}

void Connection::ShutDown() {
  if (fork_guard_.forked() || shared_->closing.load()) return;
  WorkTracker& tracker = shared_->tracker();
  Deadline deadline = Deadline::ForPeers(nullptr, shared_->teardown_limit,
                                         "the work left at shutdown");
  PollUntil([&] {
    tracker.Review(shared_->config.local_rank);
    if (!tracker.IsBusy(shared_->config.local_rank)) return true;
    shared_->Report(deadline.Check(shared_->label()));
    return false;
  });
  closed_at_ = Clock::now();
  shared_->closing.store(true);
  shared_->alarm().NotifyAll();
}

}  // namespace pardev::internal::nccl
