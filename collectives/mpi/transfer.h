#ifndef PARDEV_COLLECTIVES_MPI_TRANSFER_H_
#define PARDEV_COLLECTIVES_MPI_TRANSFER_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "collectives/call.h"
#include "collectives/distributed/transport.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/scratch.h"

namespace pardev::internal::mpi {

// What a transport's transfers go through, so that MPI never sees the caller's
// buffers.
struct TransferMemory {
  size_t piece_bytes;
  std::vector<Scratch> spare = {};
};

struct Envelope {
  Handle communicator;
  int process;
  int tag;
};

// All of the references must outlive the result.
std::unique_ptr<distributed::Mover> CreateMpiMover(const Library& library,
                                                   const Envelope& envelope,
                                                   const Call& call,
                                                   TransferMemory& memory);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_TRANSFER_H_
