// How the processes of a job come to share one NCCL communicator.

#ifndef PARDEV_COLLECTIVES_MPI_NCCL_ID_H_
#define PARDEV_COLLECTIVES_MPI_NCCL_ID_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "collectives/mpi/job.h"
#include "pardev/collectives/nccl_communicator.h"

namespace pardev::internal::mpi {

// All block, and every process calls them at the same point of a round.

// Whether every process passes the same id. The processes must just have met.
absl::StatusOr<bool> AllHaveId(Job& job, const std::optional<NcclId>& id);

// The least of the processes' values.
absl::StatusOr<uint64_t> FirstUnfinishedOfAll(Job& job, uint64_t own);

// An id that the first process makes.
absl::StatusOr<NcclId> ShareNewId(Job& job);

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_NCCL_ID_H_
