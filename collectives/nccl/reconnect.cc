#include "collectives/nccl/reconnect.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

absl::StatusOr<bool> AllHaveId(distributed::Coordinator& coordinator,
                               const std::optional<NcclId>& id) {
  const NcclId own = id.value_or(NcclId());  // A real one is never blank.
  PARDEV_ASSIGN_OR_RETURN(const std::vector<NcclId> ids,
                          coordinator.FromAll(own));
  return id.has_value() && std::ranges::count(ids, own) == std::ssize(ids);
}

absl::StatusOr<uint64_t> FirstUnfinishedOfAll(
    distributed::Coordinator& coordinator, uint64_t own) {
  PARDEV_RETURN_IF_ERROR(coordinator.Barrier("the count of NCCL's calls"));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<uint64_t> steps,
                          coordinator.FromAll(own));
  return std::ranges::min(steps);
}

absl::StatusOr<NcclId> ShareNewId(distributed::Coordinator& coordinator) {
  const distributed::Membership& membership = coordinator.membership();
  const absl::StatusOr<NcclId> own =
      membership.index() == 0 ? CreateNcclId() : NcclId();
  if (!own.ok()) return WithContext(own.status(), membership.Describe(0));
  PARDEV_RETURN_IF_ERROR(coordinator.Barrier("the sharing of NCCL's id"));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<NcclId> ids,
                          coordinator.FromAll(*own));
  return ids[0];
}

}  // namespace pardev::internal::nccl
