#include "collectives/distributed/launch_environment.h"

#include <sched.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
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

}  // namespace

bool WasLaunched() {
  return LaunchedProcesses() || NumberIn({"PMIX_RANK", "PMI_RANK"});
}

// Slurm's come last, since mpirun may start its own daemons with srun.
std::optional<int> LaunchedProcesses() {
  return NumberIn({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
}

int LaunchedIndexOnHost() {
  return NumberIn(
             {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"})
      .value_or(0);
}

bool LaunchedByHydra() { return NumberIn({"MPI_LOCALNRANKS"}).has_value(); }

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

std::string BindingWarning(int devices) {
  if (devices < 2 || !WasLaunched() || !IsBound()) return "";
  const int cores = UsableCoreCount();
  if (cores >= devices) return "";
  return absl::StrCat("the launcher has bound ", devices, " devices to ", cores,
                      cores == 1 ? " core" : " cores",
                      "; use mpirun --bind-to none, or srun --cpus-per-task ",
                      devices);
}

}  // namespace pardev::internal::distributed
