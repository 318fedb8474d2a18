#ifndef PARDEV_COLLECTIVES_MPI_JOB_GROUP_H_
#define PARDEV_COLLECTIVES_MPI_JOB_GROUP_H_

#include <memory>

#include "collectives/group.h"
#include "collectives/mpi/job.h"

namespace pardev::internal::mpi {

// A new group of this process's ranks of `job`, which it keeps alive. The job
// votes on its calls, and hears of its abort.
std::shared_ptr<Group> CreateGroupIn(std::shared_ptr<Job> job);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_JOB_GROUP_H_
