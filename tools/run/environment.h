// The variables by which a rank knows its place: torchrun's, and a job id.

#ifndef PARDEV_TOOLS_RUN_ENVIRONMENT_H_
#define PARDEV_TOOLS_RUN_ENVIRONMENT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "tools/run/failure.h"

namespace run {

// Sets, in this process, what all `size` ranks share.
std::optional<Failure> SetJobVariables(int size);

// What tells one process of the job from the others.
struct Identity {
  std::optional<int> rank;   // A spare has none.
  uint32_t incarnation = 0;  // In the roster, if there is one.
};

void SetOwnVariables(const Identity& identity);

// After SetJobVariables: a NAME=VALUE that only this job's processes have.
std::string JobMark();

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_ENVIRONMENT_H_
