#ifndef PARDEV_COLLECTIVES_MPI_BOOTSTRAP_H_
#define PARDEV_COLLECTIVES_MPI_BOOTSTRAP_H_

#include "collectives/distributed/join.h"

namespace pardev::internal::mpi {

// Connects the processes of a group's MPI communicator.
distributed::Connector& MpiConnector();

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_BOOTSTRAP_H_
