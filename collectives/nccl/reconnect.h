#ifndef PARDEV_COLLECTIVES_NCCL_RECONNECT_H_
#define PARDEV_COLLECTIVES_NCCL_RECONNECT_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "collectives/distributed/coordinator.h"
#include "pardev/collectives/nccl_communicator.h"

namespace pardev::internal::nccl {

// The steps by which processes come to share one NCCL communicator again. All
// block, and every process calls them at the same point of a round.

// Whether every process passes the same id. The processes must just have met.
absl::StatusOr<bool> AllHaveId(distributed::Coordinator& coordinator,
                               const std::optional<NcclId>& id);

// The least of the processes' values.
absl::StatusOr<uint64_t> FirstUnfinishedOfAll(
    distributed::Coordinator& coordinator, uint64_t own);

// An id that the first process makes.
absl::StatusOr<NcclId> ShareNewId(distributed::Coordinator& coordinator);

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_RECONNECT_H_
