// How a Launcher is made: its back end, its place among the processes, its
// threads.

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/launch_environment.h"
#include "device_thread/errors.h"
#include "device_thread/work_queue.h"
#include "parallel_device/launcher.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// Whether work that asks for `options` may run on any other thread instead.
bool AnyThreadWillDo(const ThreadOptions& options) {
  return !options.stack_size && !options.guard_size && options.cpus.empty() &&
         !options.numa_node;
}

// "trace.2.json" for process 2.
std::string TraceFileOf(const ParallelDeviceOptions& options) {
  if (options.processes.index() == 0) return options.trace_file;
  std::filesystem::path path = options.trace_file;
  return path.replace_extension(
      absl::StrCat(".", options.processes.index(), path.extension().string()));
}

CommunicatorRequest CommunicatorRequestOf(
    absl::Span<const std::shared_ptr<Device>> devices,
    const ParallelDeviceOptions& options) {
  CommunicatorRequest request = {.backend = options.backend,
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
      check_interval_(CheckInterval(timeout_)),
      max_pending_(options.max_pending) {}

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Create(
    absl::Span<const std::shared_ptr<Device>> devices,
    const ParallelDeviceOptions& options) {
  std::unique_ptr<Launcher> launcher(new Launcher(options));
  CommunicatorRequest request = CommunicatorRequestOf(devices, options);
  PARDEV_ASSIGN_OR_RETURN(launcher->factory_,
                          CommunicatorFactory::Create(request));
  launcher->TakePlace(std::move(request.names));
  const absl::Status started =
      CatchExceptions([&] { return launcher->StartThreads(devices, options); });
  if (distributed::Coordinator* const coordinator = launcher->coordinator_) {
    if (!started.ok()) {
      coordinator->Fail(
          0, WithContext(started, absl::StrCat("could not start",
                                               launcher->Location())));
    }
    PARDEV_RETURN_IF_ERROR(coordinator->Commit());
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
    // A full queue then starts with a finished execution, so Push hardly waits.
    absl::StatusOr<std::unique_ptr<DeviceThread>> started =
        WorkQueue::StartThread(thread, options.max_pending + 1, rank);
    if (!started.ok()) return WithContext(started.status(), Label(rank));
    threads_.push_back(*std::move(started));
  }
  if (!options.trace_file.empty()) {
    PARDEV_ASSIGN_OR_RETURN(
        tracer_, Tracer::Create(TraceFileOf(options), names_, first_rank_));
  }
  PARDEV_ASSIGN_OR_RETURN(watchdog_,
                          Watchdog::Create([this] { return CheckTimeouts(); }));
  return absl::OkStatus();
}

void Launcher::TakePlace(std::vector<std::string> names) {
  coordinator_ = factory_->coordinator();
  if (coordinator_ == nullptr) {
    names_ = std::move(names);
    global_size_ = size();
    std::string warning = distributed::BindingWarning(size());
    if (!warning.empty()) warnings_.push_back(std::move(warning));
    return;
  }
  const distributed::Membership& membership = coordinator_->membership();
  names_ = membership.LocalNames();
  first_rank_ = membership.first_rank();
  global_size_ = membership.ranks();
  warnings_.assign(membership.warnings().begin(), membership.warnings().end());
}

}  // namespace pardev::internal
