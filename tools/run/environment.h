// The variables by which a rank knows its place: torchrun's, and a job id.

#ifndef PARDEV_TOOLS_RUN_ENVIRONMENT_H_
#define PARDEV_TOOLS_RUN_ENVIRONMENT_H_

#include <optional>
#include <string>

#include "tools/run/failure.h"

namespace run {

// Sets, in this process, what all `size` ranks share.
std::optional<Failure> SetJobVariables(int size);

void SetRankVariables(int rank);

// After SetJobVariables: a NAME=VALUE that only this job's processes have.
std::string JobMark();

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_ENVIRONMENT_H_
