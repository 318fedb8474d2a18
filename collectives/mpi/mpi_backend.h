#ifndef PARDEV_COLLECTIVES_MPI_MPI_BACKEND_H_
#define PARDEV_COLLECTIVES_MPI_MPI_BACKEND_H_

#include <memory>

#include "collectives/backend.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/mpi/mpi_transport.h"

namespace pardev::internal::mpi {

// The local `rank`'s back end over host memory. In a collective the ranks post
// their pointers, and the first does the work for all.
std::unique_ptr<Backend> CreateMpiBackend(Coordinator& coordinator, int rank);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_MPI_BACKEND_H_
