// Communicators between GPUs in different processes, over NCCL.

#ifndef PARDEV_COLLECTIVES_NCCL_COMMUNICATOR_H_
#define PARDEV_COLLECTIVES_NCCL_COMMUNICATOR_H_

#include <array>
#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "pardev/collectives/communicator.h"

namespace pardev {

// Names a group that is about to form. Plain bytes: one process makes it and
// hands it to the others in any way it likes.
using NcclId = std::array<std::byte, 128>;

// Each id serves one group, whose ranks must join while this process lives.
// Fails if NCCL is missing or too old.
absl::StatusOr<NcclId> CreateNcclId();

// All ranks must agree on both flags, and may set at most one.
struct NcclOptions {
  CommunicatorOptions communicator;
  // Combines values in rank order.
  bool deterministic = false;
  // Leaves to NCCL every reduction that it has, even where its results break
  // the rules in reduction.h.
  bool native_reductions = false;
};

// Makes one rank of a group of `size`, on the CUDA device `gpu`, which no other
// rank may use. Blocks until all ranks have joined, or the timeout has passed.
//
// Its calls take pointers to that GPU's memory, whose contents must be ready,
// and return once the result is there. A failure after data began to move may
// leave anything in the output, and may reach only some ranks; the others then
// fail in their next call. To recover, destroy the communicator on every rank
// and make a new one from a new id.
//
// A call takes three steps over NCCL: the ranks compare calls, move the data,
// and confirm that none has aborted. A timeout cannot name the missing rank. A
// transfer that meets a collective times out, as does a cycle of three or more
// ranks. SendReceive with one peer at both ends needs SendReceive there too.
//
// If a rank aborts between calls, passes a bad argument or is destroyed, peers
// that are in a collective or enter one within 1 s get the cause, and its
// destructor waits as long. An error outranks a cancellation, and that a
// destruction. Other peers, and those of a rank that dies or aborts during a
// call, get UNAVAILABLE if NCCL notices, or else time out.
absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(
    const NcclId& id, int rank, int size, int gpu,
    const NcclOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_NCCL_COMMUNICATOR_H_
