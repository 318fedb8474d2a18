#include "collectives/distributed/launch_environment.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "collectives/distributed/roster.h"
#include "pardev/device_thread/cpus.h"

namespace pardev::internal::distributed {
namespace {

// The first of the variables that holds a number.
std::optional<int> NumberIn(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    const char* text = std::getenv(variable);
    int number = 0;
    if (text != nullptr && absl::SimpleAtoi(text, &number)) return number;
  }
  return std::nullopt;
}

bool IsBound() {
  cpu_set_t mask[8] = {};  // Room for 8,192 CPUs.
  return sched_getaffinity(getpid(), sizeof(mask), mask) == 0 &&
         CPU_COUNT_S(sizeof(mask), mask) < sysconf(_SC_NPROCESSORS_ONLN);
}

// The values of the variables, of which any may be unset.
std::string ValuesOf(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* variable : variables) {
    if (const char* value = std::getenv(variable))
      absl::StrAppend(&text, variable, "=", value, "\n");
  }
  return text;
}

bool IsSet(std::initializer_list<const char*> variables) {
  return !ValuesOf(variables).empty();
}

// Those of torchrun, which pardev_run and many scripts set too.
absl::StatusOr<Launch> ReadTorchVariables() {
  const std::optional<int> index = NumberIn({"RANK"});
  const std::optional<int> size = NumberIn({"WORLD_SIZE"});
  if (!index || !size || *index < 0 || *index >= *size) {
    return absl::FailedPreconditionError(
        "the launcher's RANK and WORLD_SIZE must be numbers, with RANK from 0 "
        "to WORLD_SIZE - 1");
  }
  if (!IsSet({"PARDEV_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_PORT"})) {
    return absl::FailedPreconditionError(
        "RANK and WORLD_SIZE show several processes, but nothing tells their "
        "job from another; "
        "set MASTER_PORT alike in all of them, or start them with pardev_run");
  }
  if (const int here = NumberIn({"LOCAL_WORLD_SIZE"}).value_or(*size);
      here < *size) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the launcher started ", *size, " processes, but only ", here,
        " on this host, and pardev needs MPI between hosts; start them with "
        "mpirun or srun"));
  }
  return Launch{.kind = Launch::Kind::kOneHost,
                .size = size,
                .index = *index,
                .job = ValuesOf({"PARDEV_JOB_ID", "TORCHELASTIC_RUN_ID",
                                 "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"})};
}

Launch ReadMpirunVariables() {
  Launch launch = {.kind = Launch::Kind::kMpi,
                   .size = NumberIn({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                     "MV2_COMM_WORLD_SIZE"}),
                   .has_mpi = true};
  // At least so many, which is all that `mpiexec -pmi-port` says.
  if (const std::optional<int> here = NumberIn({"MPI_LOCALNRANKS"});
      !launch.size && here > 1)
    launch.size = here;
  if (launch.size && NumberIn({"OMPI_COMM_WORLD_LOCAL_SIZE"}) == launch.size) {
    launch.index = NumberIn({"OMPI_COMM_WORLD_RANK"}).value_or(0);
    launch.job = ValuesOf({"PMIX_NAMESPACE"});
  }
  return launch;
}

absl::StatusOr<Launch> ReadSlurmVariables(int size) {
  const int index = NumberIn({"SLURM_PROCID"}).value_or(0);
  // Only an interactive shell gives its commands process groups of their own.
  if (size > 1 && index == 0 && IsSet({"SLURM_PTY_PORT"}) &&
      getsid(0) != getpgrp()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "this process runs in the shell of `srun --pty`, whose other ",
        size - 1,
        " tasks do not run it; start it with a new srun, or keep it to itself: "
        "--alone for pardev's programs, communicator=\"self\" in Python"));
  }
  if (NumberIn({"SLURM_STEP_NUM_NODES"}) != 1) {
    return Launch{.kind = Launch::Kind::kMpi, .size = size, .has_mpi = true};
  }
  return Launch{.kind = Launch::Kind::kOneHost,
                .size = size,
                .index = index,
                .job = ValuesOf({"SLURM_JOB_ID", "SLURM_STEP_ID"}),
                .has_mpi = true};
}

pid_t ParentOf(pid_t process) {
  std::ifstream status(absl::StrCat("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    pid_t parent = 0;
    if (line.starts_with("PPid:") && absl::SimpleAtoi(line.substr(5), &parent))
      return parent;
  }
  return 0;
}

bool HasMemoryFile(pid_t process, const std::string& name) {
  const std::string target = absl::StrCat("/memfd:", name, " (deleted)");
  std::error_code error;
  for (std::filesystem::directory_iterator
           entry(absl::StrCat("/proc/", process, "/fd"), error),
       end;
       !error && entry != end; entry.increment(error)) {
    std::error_code closed;
    if (std::filesystem::read_symlink(entry->path(), closed) == target)
      return true;
  }
  return false;
}

// The claim is an open file, since a subprocess may be given a copy of the
// environment that lacks any variable set here.
pid_t FindOrMakeClaim() {
  // A spare may set RANK only once it has made its claim.
  const std::string name = absl::StrCat(
      "pardev_rank_",
      std::hash<std::string>()(
          IsSet({kIncarnationVariable})
              ? ValuesOf({"PARDEV_JOB_ID", kIncarnationVariable})
              : ValuesOf({"PARDEV_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_PORT",
                          "RANK", "PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK",
                          "PMI_ID", "SLURM_JOB_ID", "SLURM_STEP_ID",
                          "SLURM_PROCID"})));
  for (pid_t ancestor = getppid(); ancestor > 0;
       ancestor = ParentOf(ancestor)) {
    if (HasMemoryFile(ancestor, name)) return ancestor;
  }
  memfd_create(name.c_str(), MFD_CLOEXEC);  // Never closed.
  return getpid();
}

}  // namespace

// The innermost launcher counts: torchrun may run under srun or mpirun, and
// mpirun may start its own daemons with srun.
absl::StatusOr<Launch> ReadLaunch() {
  if (IsSet({"PARDEV_JOB_ID", "TORCHELASTIC_RUN_ID"}) &&
      NumberIn({"WORLD_SIZE"}) != 1)
    return ReadTorchVariables();
  const bool by_mpirun =
      IsSet({"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "PMI_PORT",
             "MV2_COMM_WORLD_SIZE", "PALS_RANKID"});
  if (by_mpirun && ReadMpirunVariables().size != 1)
    return ReadMpirunVariables();
  // One process that such a launcher has started is no task of Slurm.
  const bool is_single =
      by_mpirun || IsSet({"PARDEV_JOB_ID", "TORCHELASTIC_RUN_ID"});

  const std::optional<int> tasks = NumberIn({"SLURM_STEP_NUM_TASKS"});
  const std::optional<int> processes = NumberIn({"PMI_SIZE"});
  if (!is_single && tasks > 1 && processes.value_or(*tasks) == tasks)
    return ReadSlurmVariables(*tasks);
  if (!is_single && processes > 1) return ReadMpirunVariables();
  if (NumberIn({"WORLD_SIZE"}) > 1 && IsSet({"RANK"}))
    return ReadTorchVariables();
  if (is_single || tasks || processes)
    return Launch{.kind = Launch::Kind::kOneHost, .size = 1, .has_mpi = true};
  return IsSet({"PMIX_RANK", "PMI_RANK"}) ? ReadMpirunVariables() : Launch();
}

bool ClaimLaunch() {
  // A child of fork() inherits the value.
  static std::atomic<pid_t> claimant = 0;
  if (claimant.load() == 0) claimant.store(FindOrMakeClaim());
  return claimant.load() == getpid();
}

std::optional<int> LaunchedIndexOnHost() {
  const absl::StatusOr<Launch> launch = ReadLaunch();
  if (!launch.ok()) return NumberIn({"LOCAL_RANK"});
  if (launch->kind == Launch::Kind::kOneHost && launch->size > 1)
    return launch->index;
  return NumberIn({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                   "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID",
                   "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"});
}

bool LaunchedByHydra() { return IsSet({"MPI_LOCALNRANKS", "PMI_PORT"}); }

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

std::string BindingWarning(int devices) {
  if (devices < 2 || !IsBound() || !ReadLaunch().value_or(Launch()).has_mpi)
    return "";
  const int cores = UsableCoreCount();
  if (cores >= devices) return "";
  return absl::StrCat("the launcher has bound ", devices, " devices to ", cores,
                      cores == 1 ? " core" : " cores",
                      "; use mpirun --bind-to none, or srun --cpus-per-task ",
                      devices);
}

}  // namespace pardev::internal::distributed
