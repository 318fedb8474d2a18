// How processes come together.

#ifndef PARDEV_COLLECTIVES_MPI_JOIN_H_
#define PARDEV_COLLECTIVES_MPI_JOIN_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/job.h"
#include "pardev/collectives/process_group.h"

namespace pardev::internal::mpi {

// Blocks until each of several `processes` has called it, for `timeout` or a
// minute, whichever is longer. If any brings a refusal, all get that error.
// The job is left in round 0, which the caller fails or concludes.
absl::StatusOr<std::shared_ptr<Job>> Join(const ProcessGroup& processes,
                                          const Application& application,
                                          absl::Duration timeout);

// Fails the other processes' Join with `error`, and returns the reason that
// they get. Just returns `error` for one process alone.
absl::Status RefuseToJoin(const ProcessGroup& processes,
                          const absl::Status& error, absl::Duration timeout);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_JOIN_H_
