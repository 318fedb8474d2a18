#ifndef PARDEV_COLLECTIVES_MPI_CONSENT_H_
#define PARDEV_COLLECTIVES_MPI_CONSENT_H_

#include "absl/status/status.h"
#include "pardev/collectives/backend.h"
#include "pardev/collectives/call.h"
#include "pardev/collectives/group.h"

namespace pardev::internal::mpi {

// For the first rank of a `group` that is part of a job, once all of its ranks
// have met. Blocks until the ranks of every process are known to agree on the
// call. For an all-gather, it fills in the group's rows.
absl::Status ObtainConsent(Group& group, const Call& call,
                           const Meeting& meeting, Backend& backend);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_CONSENT_H_
