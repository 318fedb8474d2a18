// A program that leaves its launcher, and MPI, to pardev. check_jobs runs it in
// each of its ways. Usage: process_job WAY [mpi]

#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/mpi/library.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"

namespace pardev {
namespace {

// Outlives the end of MPI.
std::shared_ptr<ParallelDevice> kept;

// MPI_Finalize starts by deleting the attributes of MPI_COMM_SELF.
absl::Status ReportFinalizing() {
  using internal::mpi::Handle;
  PARDEV_ASSIGN_OR_RETURN(const auto* mpi, internal::mpi::LoadLibrary());
  const auto never_copy = [](Handle, int, void*, void*, void*, int* copied) {
    return *copied = 0;
  };
  const auto report = [](Handle, int, void*, void*) {
    std::cout << "entered MPI_Finalize\n" << std::flush;
    return 0;
  };
  int key = 0;
  mpi->comm_create_keyval(never_copy, report, &key, nullptr);
  return mpi->Check(mpi->comm_set_attr(mpi->self, key, nullptr), "testing");
}

// Process 1 works on alone, when the others have nothing left to do.
absl::Status Outlast(std::shared_ptr<ParallelDevice> device, bool is_second) {
  device = nullptr;
  if (!is_second) return absl::OkStatus();
  absl::SleepFor(absl::Seconds(1));
  return absl::AbortedError("process 1 fails last");
}

void ForkAndExit(ParallelDevice& device) {
  const pid_t child = fork();
  if (child == 0) {
    const absl::StatusOr<ProcessGroup> world = ProcessGroup::World();
    if (absl::IsFailedPrecondition(device.Barrier()) && world.ok() &&
        world->size() == 1) {
      std::cout << "the child was refused, and is alone\n";
    }
    std::exit(0);
  }
  waitpid(child, nullptr, 0);
}

absl::Status RunASubprocess() {
  const char* const arguments[] = {"process_job", "sum", nullptr};
  pid_t child = 0;
  int status = -1;
  if (posix_spawn(&child, "/proc/self/exe", nullptr, nullptr,
                  const_cast<char**>(arguments), environ) == 0) {
    waitpid(child, &status, 0);
  }
  return status == 0 ? absl::OkStatus()
                     : absl::InternalError("the subprocess failed");
}

// The first process times out in the job's first Create. Only then does the
// other start on its own.
void MissTheFirstCreate(const ParallelDeviceOptions& options) {
  const std::filesystem::path sign =
      std::filesystem::temp_directory_path() / "late";
  while (options.processes.index() != 0 && !std::filesystem::exists(sign))
    absl::SleepFor(absl::Milliseconds(10));
  const absl::Duration timeout = options.processes.index() == 0
                                     ? absl::Milliseconds(300)
                                     : absl::Minutes(10);
  std::cout << CreateCommunicators(options.processes, 2,
                                   {.communicator = {.timeout = timeout},
                                    .backend = options.backend})
                   .status()
            << "\n"
            << std::flush;
  std::filesystem::create_directory(sign);
}

// The same in every process.
absl::StatusOr<pid_t> PidOfTheLast(ParallelDevice& device) {
  std::vector<int32_t> pids(device.global_size());
  pids.back() = getpid();
  PARDEV_ASSIGN_OR_RETURN(Tensor x, device.ScalarsFromSequence<int32_t>(pids));
  PARDEV_ASSIGN_OR_RETURN(x, device.AllReduce(x));
  PARDEV_ASSIGN_OR_RETURN(pids, ToVector<int32_t>(x));
  return pids[0];
}

// Only the last process times out by itself. Of six, it is no neighbour of the
// first, and so misses no goodbye. The first comes back when it is too late.
absl::Status CarryOnWithoutTheFirst(ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(const pid_t last, PidOfTheLast(device));
  if (device.first_rank() == 0) {
    std::signal(SIGTERM, SIG_IGN);
    while (kill(last, 0) == 0) absl::SleepFor(absl::Milliseconds(1));
    return absl::OkStatus();
  }
  const bool is_last =
      device.first_rank() + device.size() == device.global_size();
  std::cout << device.Barrier(
                   {.timeout = is_last ? absl::Seconds(3) : absl::Minutes(10)})
            << "\n"
            << std::flush;
  return absl::OkStatus();
}

// The first process times out, and then works on for longer than the other
// would wait for a suspected one. Meanwhile the other is paused at its exit.
absl::Status LingerAfterATimeout(ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(const pid_t last, PidOfTheLast(device));
  const bool is_first = device.first_rank() == 0;
  const auto unanswered = [](Replica& replica) {
    if (replica.rank() == 0) return replica.Receive({}, 2).status();
    while (replica.rank() == 2 && !replica.stop_token().stop_requested()) {
      absl::SleepFor(absl::Milliseconds(1));
    }
    return absl::OkStatus();
  };
  const absl::Status status = device.Run(
      unanswered, {.timeout = is_first ? absl::Seconds(1) : absl::Minutes(10)});
  if (is_first) {
    absl::SleepFor(absl::Seconds(1));
    kill(last, SIGSTOP);
    absl::SleepFor(absl::Seconds(6));
    kill(last, SIGCONT);
    absl::SleepFor(absl::Milliseconds(500));
    std::cout << "lingered after " << status << "\n";
  }
  return absl::OkStatus();
}

// The first process times out and finalizes MPI itself. The other stays away
// for longer than an exit would wait for a suspected one.
absl::Status FinalizeAfterATimeout(ParallelDevice& device) {
  if (device.first_rank() != 0) {
    absl::SleepFor(absl::Seconds(8));
    return absl::OkStatus();
  }
  const absl::Status status = device.Barrier({.timeout = absl::Seconds(1)});
  PARDEV_ASSIGN_OR_RETURN(const auto* mpi, internal::mpi::LoadLibrary());
  PARDEV_RETURN_IF_ERROR(mpi->Check(mpi->finalize(), "finalizing"));
  std::cout << "finalized after " << status << "\n";
  return absl::OkStatus();
}

// While the first process waits at its exit for the other, which never comes, a
// thread of it destroys the device and ends the job.
absl::Status QuitFromAThread(std::shared_ptr<ParallelDevice> device) {
  if (device->first_rank() != 0) absl::SleepFor(absl::InfiniteDuration());
  std::thread([device = std::move(device)]() mutable {
    absl::SleepFor(absl::Seconds(1));
    device = nullptr;
    std::cout << "a thread quits\n" << std::flush;
    std::_Exit(3);
  }).detach();
  return absl::OkStatus();
}

// The first process exits while a thread of it waits for the other's data. The
// other is in reach, but stalls on its input for longer than a suspected one
// may.
absl::Status ExitDuringACall(const ProcessGroup& world,
                             std::optional<BackendKind> backend) {
  constexpr int kBytes = 16 << 10;  // Too long to go with the vote.
  static void* const buffer = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  PARDEV_ASSIGN_OR_RETURN(auto ends,
                          CreateCommunicators(world, 1, {.backend = backend}));
  auto sum = [end = std::move(ends[0])] {
    return end->AllReduce(buffer, buffer, {DType::kUint8, {kBytes}});
  };
  PARDEV_RETURN_IF_ERROR(sum());
  if (world.index() == 0) {
    std::thread([sum = std::move(sum)] { sum().IgnoreError(); }).detach();
    absl::SleepFor(absl::Seconds(1));
    return absl::OkStatus();
  }
  std::signal(SIGSEGV, [](int) {
    sleep(8);
    mprotect(buffer, kBytes, PROT_READ | PROT_WRITE);
  });
  mprotect(buffer, kBytes, PROT_NONE);
  std::cout << "the stalled call returned " << sum() << "\n";
  return absl::OkStatus();
}

absl::Status Run(const std::string& way, bool forces_mpi) {
  ParallelDeviceOptions options;
  if (forces_mpi) options.backend = BackendKind::kMpi;
  if (way != "alone") {
    PARDEV_ASSIGN_OR_RETURN(options.processes, ProcessGroup::World());
  }
  if (options.processes.mpi_communicator())
    PARDEV_RETURN_IF_ERROR(ReportFinalizing());
  if (way == "stall")
    return ExitDuringACall(options.processes, options.backend);
  if (way == "spawn" && options.processes.index() == 0)
    PARDEV_RETURN_IF_ERROR(RunASubprocess());
  if (way == "late") MissTheFirstCreate(options);
  PARDEV_ASSIGN_OR_RETURN(const auto context, Context::Create());
  PARDEV_ASSIGN_OR_RETURN(const auto cpu, context->FindDevice("cpu:0"));
  PARDEV_ASSIGN_OR_RETURN(auto device,
                          ParallelDevice::Create({cpu, cpu}, options));
  for (const std::string& line : device->warnings()) std::cout << line << "\n";

  if (way == "keep") kept = device;
  if (way == "fork") ForkAndExit(*device);
  if (options.processes.index() == 1 &&
      (way == "leave" || way == "fail" || way == "die")) {
    std::cout << "process 1 goes\n" << std::flush;
    if (way == "die") raise(SIGKILL);
    std::exit(way == "fail" ? 3 : 0);
  }

  if (way == "second") {
    device = nullptr;
    if (options.processes.index() == 1) return absl::OkStatus();
    std::cout << ParallelDevice::Create({cpu}, options).status() << "\n";
    return absl::OkStatus();
  }
  if (way == "outlast") {
    return Outlast(std::move(device), options.processes.index() == 1);
  }
  if (way == "linger") return LingerAfterATimeout(*device);
  if (way == "finalize") return FinalizeAfterATimeout(*device);
  if (way == "quit") return QuitFromAThread(std::move(device));
  if (way == "vanish") return CarryOnWithoutTheFirst(*device);

  std::vector<int32_t> ramp(device->global_size());
  for (int rank = 0; rank < device->global_size(); ++rank)
    ramp[rank] = rank + 1;
  PARDEV_ASSIGN_OR_RETURN(Tensor x, device->ScalarsFromSequence<int32_t>(ramp));
  PARDEV_ASSIGN_OR_RETURN(x, device->AllReduce(x));
  PARDEV_ASSIGN_OR_RETURN(const auto sum, ToVector<int32_t>(x));
  const bool loaded = dlsym(RTLD_DEFAULT, "MPI_Comm_idup") != nullptr;
  std::cout << "sum " << sum[0] << " on " << BackendName(device->backend())
            << (loaded ? ", with MPI\n" : ", without MPI\n");
  return absl::OkStatus();
}

}  // namespace
}  // namespace pardev

int main(int argc, char** argv) {
  const absl::Status status = pardev::Run(
      argc > 1 ? argv[1] : "", argc > 2 && std::string(argv[2]) == "mpi");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
