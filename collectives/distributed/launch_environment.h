// What mpirun or srun has told this process, and done to it.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_LAUNCH_ENVIRONMENT_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_LAUNCH_ENVIRONMENT_H_

#include <optional>
#include <string>

namespace pardev::internal::distributed {

// Whether a launcher started this process. A batch script is not one.
bool WasLaunched();

// How many processes it started, if it says.
std::optional<int> LaunchedProcesses();

// This process's place among those on its host, or 0.
int LaunchedIndexOnHost();

// Whether it is MPICH's launcher, which Open MPI cannot talk to.
bool LaunchedByHydra();

std::string HostName();

// One line if the launcher has left fewer cores than `devices`, or else "".
std::string BindingWarning(int devices);

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_LAUNCH_ENVIRONMENT_H_
