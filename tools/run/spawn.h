#ifndef PARDEV_TOOLS_RUN_SPAWN_H_
#define PARDEV_TOOLS_RUN_SPAWN_H_

#include <sys/types.h>

#include <csignal>
#include <variant>

#include "tools/run/environment.h"
#include "tools/run/failure.h"

namespace run {

// Runs `command`, which ends with a null, in a child with the signal mask
// `mask`. The child dies with this process, and leads a process group, so that
// a signal to this one's does not reach it twice.
std::variant<pid_t, Failure> SpawnRank(const Identity& identity,
                                       char* const* command,
                                       const sigset_t& mask);

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_SPAWN_H_
