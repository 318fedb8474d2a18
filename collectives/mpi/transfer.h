#ifndef PARDEV_COLLECTIVES_MPI_TRANSFER_H_
#define PARDEV_COLLECTIVES_MPI_TRANSFER_H_

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/mpi/data_channel.h"
#include "collectives/mpi/mpi_transport.h"

namespace pardev::internal::mpi {

// What one rank's transfers go through, so that MPI never sees the caller's
// buffers.
struct TransferScratch {
  Scratch outgoing;
  Scratch incoming;
};

// Does a send, a receive or both for the local `rank`, over host memory.
// Blocks.
absl::Status Transfer(Coordinator& coordinator, int rank, const Call* send,
                      const Call* receive, TransferScratch& scratch);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_TRANSFER_H_
