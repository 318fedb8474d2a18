#ifndef PARDEV_COLLECTIVES_MPI_MPI_BACKEND_H_
#define PARDEV_COLLECTIVES_MPI_MPI_BACKEND_H_

#include <memory>

#include "absl/time/time.h"
#include "collectives/mpi/job.h"
#include "collectives/team.h"

namespace pardev::internal::mpi {

// This process's ranks of `job`, over host memory. In a collective they post
// their pointers, and the first does the work for all.
Team CreateMpiTeam(const std::shared_ptr<Job>& job, bool deterministic,
                   absl::Duration timeout);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_MPI_BACKEND_H_
