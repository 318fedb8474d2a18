#ifndef PARDEV_COLLECTIVES_MPI_BOOTSTRAP_H_
#define PARDEV_COLLECTIVES_MPI_BOOTSTRAP_H_

#include <memory>

#include "absl/status/statusor.h"
#include "collectives/distributed/root_connector.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/session.h"

namespace pardev::internal::mpi {

// What connects the processes of the application's `communicator`, of which
// this is number `index` of `size`. The same until the application frees it.
// Does not block. Call it without the session's lock.
absl::StatusOr<std::shared_ptr<distributed::RootConnector>> ConnectorOf(
    Session& session, Handle communicator, int index, int size);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_BOOTSTRAP_H_
