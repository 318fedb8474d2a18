#include "parallel_device/launcher.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/cuda/replica_stream.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/job.h"
#include "collectives/mpi/launch_environment.h"
#include "collectives/team.h"
#include "collectives/team_maker.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "device_thread/worker.h"
#include "parallel_device/launch.h"
#include "parallel_device/task.h"
#include "parallel_device/tracer.h"
#include "parallel_device/watchdog.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// Whether work that asks for `options` may run on any other thread instead.
bool AnyThreadWillDo(const ThreadOptions& options) {
  return !options.stack_size && !options.guard_size && options.cpus.empty() &&
         !options.numa_node;
}

// How often the watchdog looks at a launch with `timeout`.
absl::Duration PatrolInterval(absl::Duration timeout) {
  return std::max(timeout / 16, absl::Milliseconds(1));
}

// How often it listens for other processes while an execution is pending.
constexpr absl::Duration kListenInterval = absl::Milliseconds(20);

// "trace.2.json" for process 2.
std::string TraceFileOf(const ParallelDeviceOptions& options) {
  if (options.processes.index() == 0) return options.trace_file;
  std::filesystem::path path = options.trace_file;
  return path.replace_extension(
      absl::StrCat(".", options.processes.index(), path.extension().string()));
}

TeamRequest TeamRequestOf(absl::Span<const std::shared_ptr<Device>> devices,
                          const ParallelDeviceOptions& options) {
  TeamRequest request = {.backend = options.backend,
                         .deterministic = options.deterministic,
                         .native_reductions = options.native_reductions,
                         .processes = options.processes,
                         .timeout = options.timeout};
  for (const std::shared_ptr<Device>& device : devices) {
    request.names.push_back(device->name());
    request.gpus.push_back(device->traits().cuda_device);
  }
  return request;
}

}  // namespace

Launcher::Launcher(const ParallelDeviceOptions& options)
    : timeout_(options.timeout),
      patrol_interval_(PatrolInterval(timeout_)),
      max_pending_(options.max_pending) {}

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Create(
    absl::Span<const std::shared_ptr<Device>> devices,
    const ParallelDeviceOptions& options) {
  std::unique_ptr<Launcher> launcher(new Launcher(options));
  TeamRequest request = TeamRequestOf(devices, options);
  PARDEV_ASSIGN_OR_RETURN(launcher->team_maker_, TeamMaker::Create(request));
  launcher->TakePlace(std::move(request.names));
  const absl::Status started =
      CatchExceptions([&] { return launcher->StartThreads(devices, options); });
  if (mpi::Job* const job = launcher->job_) {
    if (!started.ok()) {
      job->Fail(0, WithContext(started, absl::StrCat("could not start",
                                                     launcher->Location())));
    }
    PARDEV_RETURN_IF_ERROR(job->Conclude());
  }
  PARDEV_RETURN_IF_ERROR(started);
  return launcher;
}

absl::Status Launcher::StartThreads(
    absl::Span<const std::shared_ptr<Device>> devices,
    const ParallelDeviceOptions& options) {
  for (int rank = 0; rank < size(); ++rank) {
    const std::shared_ptr<Device>& device = devices[rank];
    const std::optional<int> gpu = device->traits().cuda_device;
    streams_.push_back(gpu ? std::make_unique<ReplicaStream>(*gpu) : nullptr);
    ThreadOptions thread =
        options.threads.empty() ? ThreadOptions() : options.threads[rank];
    if (thread.name.empty()) thread.name = absl::StrCat("pardev:", rank);
    if (rank == 0) {
      caller_may_help_ = device->traits().runs_on_any_thread && !gpu &&
                         AnyThreadWillDo(thread);
    }
    // A full queue then starts with a finished launch, so Push hardly waits.
    absl::StatusOr<std::unique_ptr<Worker>> worker =
        Worker::Create(thread, options.max_pending + 1, rank);
    if (!worker.ok()) return WithContext(worker.status(), Label(rank));
    workers_.push_back(*std::move(worker));
  }
  if (!options.trace_file.empty()) {
    PARDEV_ASSIGN_OR_RETURN(
        tracer_, Tracer::Create(TraceFileOf(options), names_, first_rank_));
  }
  PARDEV_ASSIGN_OR_RETURN(watchdog_,
                          Watchdog::Create([this] { return Patrol(); }));
  return absl::OkStatus();
}

void Launcher::TakePlace(std::vector<std::string> names) {
  job_ = team_maker_->job();
  if (job_ == nullptr) {
    names_ = std::move(names);
    global_size_ = size();
    std::string warning = mpi::BindingWarning(size());
    if (!warning.empty()) warnings_.push_back(std::move(warning));
    return;
  }
  const mpi::Census& census = job_->census();
  names_ = census.LocalNames();
  first_rank_ = census.first_rank();
  global_size_ = census.ranks();
  warnings_.assign(census.warnings().begin(), census.warnings().end());
}

std::string Launcher::Location() const {
  if (job_ == nullptr) return "";
  return " in " + job_->census().Describe(job_->census().index());
}

absl::Status Launcher::Refuse(const absl::Status& error) {
  if (job_ == nullptr || !CheckCaller().ok()) return error;
  const std::scoped_lock lock(mutex_);
  job_->Fail(++launches_,
             WithContext(error, absl::StrCat("could not start", Location())));
  return error;
}

absl::StatusOr<std::shared_ptr<Launch>> Launcher::Start(
    Task& task, const CallOptions& options) {
  return Enqueue(task, options, nullptr, task.is_local());
}

absl::Status Launcher::Run(Task& task, const CallOptions& options) {
  return RunAndWait(task, options, task.is_local());
}

absl::Status Launcher::RunLocally(Task& task) {
  return RunAndWait(task, {}, /*is_local=*/true);
}

absl::Status Launcher::RunAndWait(Task& task, const CallOptions& options,
                                  bool is_local) {
  bool borrowed = false;
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<Launch> launch,
                          Enqueue(task, options, &borrowed, is_local));
  if (borrowed) {
    launch->RunReplica(0);
    PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
    workers_[0]->EndBorrow();
  }
  launch->Wait();
  return launch->status();
}

absl::StatusOr<std::shared_ptr<Launch>> Launcher::Enqueue(
    Task& task, const CallOptions& options, bool* borrowed, bool is_local) {
  PARDEV_RETURN_IF_ERROR(CheckCaller());
  const absl::Duration timeout = options.timeout.value_or(timeout_);
  if (options.timeout) {
    const absl::Status status = CheckTimeout(timeout);
    if (!status.ok()) return is_local ? status : Refuse(status);
  }
  const Launch* const parent =
      borrowed != nullptr ? Launch::Current() : nullptr;
  auto launch = std::make_shared<Launch>(*this, task, timeout, parent);
  if (parent != nullptr || options.stop_token.stop_possible()) {
    task.CancelOn(options.stop_token,
                  parent != nullptr ? parent->stop_token() : std::stop_token(),
                  launch);
  }

  std::unique_lock lock(mutex_);
  DropFinished();
  if (pending_.size() >= max_pending_) {
    if (absl::Status refusal = AwaitRoom(lock, *launch); !refusal.ok()) {
      // Finishes the launch, so that no late canceller reaches the task.
      launch->Fail(refusal);
      launch->Wait();
      return is_local ? refusal : Refuse(refusal);
    }
  }
  if (job_ == nullptr) {
    launch->set_number(++launches_);
    if (pending_.empty() && TeamIsHealthy()) launch->Attach(&team_);
  } else if (!is_local) {
    launch->set_number(++launches_);
    launch->JoinRound(*job_);
  }
  pending_.push_back({launch});
  for (int rank = size() - 1; rank >= 0; --rank) {
    if (rank == 0 && borrowed != nullptr && caller_may_help_ &&
        workers_[0]->TryBorrow()) {
      *borrowed = true;
    } else {
      workers_[rank]->Push([launch](int index) { launch->RunReplica(index); });
    }
  }
  lock.unlock();
  watchdog_->PatrolWithin(timeout == timeout_ ? patrol_interval_
                                              : PatrolInterval(timeout));
  if (job_ != nullptr) watchdog_->PatrolWithin(kListenInterval);
  return launch;
}

absl::Status Launcher::AwaitRoom(std::unique_lock<std::mutex>& lock,
                                 const Launch& launch) {
  while (pending_.size() >= max_pending_) {
    const std::shared_ptr<Launch> oldest = pending_.front().launch;
    const Progress before = CurrentProgress();
    lock.unlock();
    const bool finished = oldest->Wait(launch.timeout(), launch.stop_token());
    PARDEV_RETURN_IF_ERROR(launch.status());
    lock.lock();
    DropFinished();
    if (!finished && CurrentProgress() == before) {
      lock.unlock();
      return absl::DeadlineExceededError(absl::StrCat(
          launch.task().name(), " could not start within ",
          absl::FormatDuration(launch.timeout()), ": max_pending is ",
          max_pending_, ", and the oldest execution is ", oldest->Whereabouts(),
          "; cancel that one, or raise max_pending"));
    }
  }
  return absl::OkStatus();
}

void Launcher::AwaitTurn(Launch& launch) {
  Team retired;  // Outlives the lock, since its end may wait for GPUs.
  std::unique_lock lock(mutex_);
  while (!launch.attached()) {
    DropFinished();
    const std::shared_ptr<Launch> oldest = pending_.front().launch;
    if (oldest.get() == &launch && job_ != nullptr) {
      lock.unlock();
      BeginRound(launch);
      return;
    }
    if (oldest.get() == &launch) {
      if (!TeamIsHealthy()) {
        retired = std::exchange(team_, team_maker_->MakeTeam(timeout_));
      }
      launch.Attach(&team_);
      return;
    }
    lock.unlock();
    // The watchdog is this wait's deadline.
    if (!oldest->Wait(absl::InfiniteDuration(), launch.stop_token())) return;
    lock.lock();
  }
}

// Attaches the oldest launch of a device that spans processes, or fails it.
void Launcher::BeginRound(Launch& launch) {
  Team retired;  // Outlives the locks.
  const std::scoped_lock round_lock(round_mutex_);
  if (launch.attached() || launch.failed()) return;
  job_->Begin(launch.number(), launch.task().name(), launch.timeout());
  const absl::StatusOr<bool> reconnected = CatchExceptions(
      [&] { return team_maker_->BeginRound(launch.timeout()); });
  if (!reconnected.ok()) {
    launch.FailFromJob(reconnected.status());
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (*reconnected || !TeamIsHealthy()) {
    retired = std::exchange(team_, team_maker_->MakeTeam(timeout_));
  }
  job_->Serve(team_.group, team_.endpoints[0]->collectives());
  launch.Attach(&team_);
}

absl::Status Launcher::EndRound() {
  PARDEV_RETURN_IF_ERROR(team_maker_->EndRound(team_));
  return job_->Conclude();
}

void Launcher::CancelAll() {
  if (fork_guard_.forked()) return;
  const std::vector<std::shared_ptr<Launch>> launches = PendingLaunches();
  // Newest first, so that none starts when the one before it gives way.
  std::for_each(launches.rbegin(), launches.rend(),
                [](const auto& launch) { launch->Cancel(); });
}

absl::Status Launcher::Drain() {
  PARDEV_RETURN_IF_ERROR(CheckCaller());
  const std::stop_token stop = Launch::CurrentStopToken();
  for (const std::shared_ptr<Launch>& launch : PendingLaunches()) {
    // The watchdog stops a stalled launch, but its work may ignore that.
    for (bool stopped = launch->failed();
         !launch->Wait(launch->timeout(), stop); stopped = launch->failed()) {
      if (stop.stop_requested()) {
        return absl::CancelledError(
            "the execution that waits was asked to stop");
      }
      if (!stopped) continue;
      return absl::DeadlineExceededError(
          absl::StrCat("an execution that was asked to stop is still ",
                       launch->Whereabouts(), " after ",
                       absl::FormatDuration(launch->timeout()),
                       "; make long work poll its stop token"));
    }
  }
  return absl::OkStatus();
}

absl::Status Launcher::CheckCaller() const {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  return Launch::CheckCallerIsOutside(this);
}

void Launcher::DropFinished() {
  while (!pending_.empty() && pending_.front().launch->finished()) {
    pending_.pop_front();
  }
}

bool Launcher::TeamIsHealthy() const {
  return team_.group != nullptr && !team_.group->aborted();
}

std::vector<std::shared_ptr<Launch>> Launcher::PendingLaunches() {
  const std::scoped_lock lock(mutex_);
  DropFinished();
  std::vector<std::shared_ptr<Launch>> launches;
  launches.reserve(pending_.size());
  for (const Pending& pending : pending_) launches.push_back(pending.launch);
  return launches;
}

Launcher::Progress Launcher::CurrentProgress() const {
  if (pending_.empty()) return {};
  const Launch& oldest = *pending_.front().launch;
  return {oldest.number(), oldest.unfinished(),
          team_.group == nullptr ? 0 : team_.group->roster().CallsEntered(),
          job_ == nullptr ? 0 : job_->waits()};
}

std::string Launcher::LastCalls(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  return absl::StrCat("; ", team_.group->roster().LastCalls(number));
}

absl::Duration Launcher::Patrol() {
  const absl::Duration next_patrol = ExpireStalled();
  if (job_ == nullptr) return next_patrol;
  const std::vector<std::shared_ptr<Launch>> launches = PendingLaunches();
  for (const std::shared_ptr<Launch>& launch : launches) {
    launch->HeedOtherProcesses(/*poll=*/launch == launches.front());
  }
  return launches.empty() ? next_patrol
                          : std::min(next_patrol, kListenInterval);
}

// Fails the launches whose timeout has passed without progress. The oldest goes
// alone, since those behind it may well succeed once it gives way.
absl::Duration Launcher::ExpireStalled() {
  absl::InlinedVector<std::shared_ptr<Launch>, 1> stalled;
  absl::Duration next_patrol = absl::InfiniteDuration();
  {
    const std::scoped_lock lock(mutex_);
    DropFinished();
    const Progress progress = CurrentProgress();
    const bool progressed = std::exchange(last_progress_, progress) != progress;
    for (auto& [launch, quiet, overdue_at] : pending_) {
      if (launch->failed() || launch->finished()) continue;
      // A wait for other processes has its own deadline, and a better error.
      // A launch behind it that is no less patient waits for that verdict.
      const bool waits =
          job_ != nullptr && job_->is_waiting() &&
          launch->timeout() >= pending_.front().launch->timeout();
      if (progressed || waits || !quiet) {
        quiet.emplace(launch->timeout());
        overdue_at.reset();
      }
      const absl::Duration interval = PatrolInterval(launch->timeout());
      next_patrol = std::min(next_patrol, interval);
      const absl::Duration elapsed = quiet->Elapsed();
      if (elapsed <= launch->timeout()) continue;
      // An extra interval lets a collective's own deadline speak first.
      if (!overdue_at) overdue_at = elapsed;
      if (elapsed - *overdue_at >= interval &&
          (stalled.empty() || stalled[0] != pending_.front().launch)) {
        stalled.push_back(launch);
      }
    }
  }
  for (const std::shared_ptr<Launch>& launch : stalled) launch->Expire();
  return next_patrol;
}

}  // namespace pardev::internal
