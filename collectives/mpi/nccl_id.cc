#include "collectives/mpi/nccl_id.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>

#include "absl/status/statusor.h"
#include "collectives/mpi/carrier.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/job.h"
#include "device_thread/errors.h"
#include "pardev/collectives/nccl_communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {

absl::StatusOr<bool> AllHaveId(Job& job, const std::optional<NcclId>& id) {
  const Census& census = job.census();
  const NcclId own = id.value_or(NcclId());  // A real one is never blank.
  Carrier carrier(job);
  carrier.out().Lay(census.processes(), [](int) { return sizeof(NcclId); });
  std::ranges::copy(own, carrier.out()[census.index()]);
  PARDEV_RETURN_IF_ERROR(carrier.AllGather());
  for (int process = 0; process < census.processes(); ++process) {
    if (!std::equal(own.begin(), own.end(), carrier.out()[process]))
      return false;
  }
  return id.has_value();
}

absl::StatusOr<uint64_t> FirstUnfinishedOfAll(Job& job, uint64_t own) {
  const Census& census = job.census();
  Carrier carrier(job);
  carrier.out().Lay(census.processes(), [](int) { return sizeof(uint64_t); });
  std::memcpy(carrier.out()[census.index()], &own, sizeof(own));
  PARDEV_RETURN_IF_ERROR(job.Meet("the count of NCCL's calls"));
  PARDEV_RETURN_IF_ERROR(carrier.AllGather());
  uint64_t first = own;
  for (int process = 0; process < census.processes(); ++process) {
    uint64_t theirs = 0;
    std::memcpy(&theirs, carrier.out()[process], sizeof(theirs));
    first = std::min(first, theirs);
  }
  return first;
}

absl::StatusOr<NcclId> ShareNewId(Job& job) {
  const Census& census = job.census();
  Carrier carrier(job);
  carrier.out().Lay(census.processes(), [](int process) {
    return process == 0 ? sizeof(NcclId) : 0;
  });
  if (census.index() == 0) {
    const absl::StatusOr<NcclId> made = CreateNcclId();
    if (!made.ok()) return WithContext(made.status(), census.Describe(0));
    std::ranges::copy(*made, carrier.out()[0]);
  }
  PARDEV_RETURN_IF_ERROR(job.Meet("the sharing of NCCL's id"));
  PARDEV_RETURN_IF_ERROR(carrier.Broadcast(0));
  NcclId id;
  std::copy_n(carrier.out()[0], id.size(), id.begin());
  return id;
}

}  // namespace pardev::internal::mpi
