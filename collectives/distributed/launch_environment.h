// What a launcher has told this process, and done to it.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_LAUNCH_ENVIRONMENT_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_LAUNCH_ENVIRONMENT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace pardev::internal::distributed {

struct Launch {
  enum class Kind : uint8_t {
    kNone,
    kOneHost,  // The processes can meet without MPI.
    kMpi,      // They meet through MPI, unless there is none and `job` is set.
  };

  Kind kind = Kind::kNone;
  std::optional<int> size;  // If the launcher says.
  // If all are on one host: this one's place, and what tells their job from
  // every other there.
  int index = 0;
  std::string job;
  bool has_mpi = false;  // The launcher may be able to start MPI.
};

// Reads the environment. A batch script has no launch. An error for one that
// pardev cannot join.
absl::StatusOr<Launch> ReadLaunch();

// Makes this process the one that its launcher meant. False if that is an
// ancestor, whose environment it has only inherited.
bool ClaimLaunch();

// This process's place among those on its host, if its launcher says.
std::optional<int> LaunchedIndexOnHost();

// Whether it is MPICH's launcher, which Open MPI cannot talk to.
bool LaunchedByHydra();

std::string HostName();

// One line if the launcher has left fewer cores than `devices`, or else "".
std::string BindingWarning(int devices);

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_LAUNCH_ENVIRONMENT_H_
