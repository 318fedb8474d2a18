#include "pardev/collectives/team.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/endpoint.h"
#include "pardev/collectives/group.h"
#include "pardev/collectives/shared_memory/shared_memory_backend.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace internal {

Team CreateSharedMemoryTeam(std::vector<std::string> names,
                            absl::Duration timeout) {
  Team team = {.group = std::make_shared<Group>(std::move(names))};
  const int size = team.group->size();
  for (int rank = 0; rank < size; ++rank) {
    auto endpoint = std::make_unique<Endpoint>(
        team.group, rank, CreateSharedMemoryBackend(size), timeout);
    team.endpoints.push_back(endpoint.get());
    team.communicators.push_back(
        std::make_unique<Communicator>(std::move(endpoint)));
  }
  return team;
}

absl::Status CheckGroupSize(int64_t size) {
  if (size >= 1 && size <= kMaxDevices) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "asked for ", size, " devices; the limit is 1 to ", kMaxDevices));
}

absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the timeout is ", absl::FormatDuration(timeout),
                   "; it must be positive, or infinite for none"));
}

}  // namespace internal

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateSharedMemoryCommunicators(int size, const CommunicatorOptions& options) {
  PARDEV_RETURN_IF_ERROR(internal::CheckGroupSize(size));
  PARDEV_RETURN_IF_ERROR(internal::CheckTimeout(options.timeout));
  std::vector<std::string> names = options.names;
  if (!names.empty() && std::cmp_not_equal(names.size(), size)) {
    return absl::InvalidArgumentError(
        absl::StrCat("got ", names.size(), " names for ", size, " ranks"));
  }
  names.resize(size);
  return internal::CreateSharedMemoryTeam(std::move(names), options.timeout)
      .communicators;
}

}  // namespace pardev
