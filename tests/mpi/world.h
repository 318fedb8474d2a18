// The processes that run the tests together. Only main.cc sees MPI.

#ifndef PARDEV_TESTS_MPI_WORLD_H_
#define PARDEV_TESTS_MPI_WORLD_H_

#include <optional>

#include "pardev/collectives/process_group.h"

namespace pardev::testing {

const ProcessGroup& World();

// The first `count` processes, or all if there are fewer. Unset in the others.
std::optional<ProcessGroup> FirstProcesses(int count);

// The even processes in the even ones, and the odd in the odd, last first.
ProcessGroup EverySecondProcess();

// Blocks until every process has called it. Returns the `value` of `process`.
int ValueOf(int process, int value);

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_MPI_WORLD_H_
