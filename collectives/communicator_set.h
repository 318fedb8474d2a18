#ifndef PARDEV_COLLECTIVES_COMMUNICATOR_SET_H_
#define PARDEV_COLLECTIVES_COMMUNICATOR_SET_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/backend.h"
#include "collectives/endpoint.h"
#include "collectives/local_group.h"
#include "pardev/collectives/communicator.h"

namespace pardev::internal {

// A group with the communicator of each of its ranks.
struct CommunicatorSet {
  std::shared_ptr<LocalGroup> group;
  std::vector<std::unique_ptr<Communicator>> communicators;
  std::vector<Endpoint*> endpoints;  // Owned by the communicators.
};

// Gives each rank of `group` the back end that `make_backend` returns.
CommunicatorSet AssembleCommunicatorSet(
    std::shared_ptr<LocalGroup> group, absl::Duration timeout,
    absl::FunctionRef<std::unique_ptr<Backend>(int rank)> make_backend);

// One rank per name.
CommunicatorSet CreateSharedMemoryCommunicatorSet(
    std::vector<std::string> names, absl::Duration timeout);

// INVALID_ARGUMENT unless `size` is from 1 to kMaxDevices.
absl::Status CheckGroupSize(int64_t size);

// INVALID_ARGUMENT unless `timeout` is positive.
absl::Status CheckTimeout(absl::Duration timeout);

// Checks `size` and the options, and returns one name per rank.
absl::StatusOr<std::vector<std::string>> NamesOf(
    int64_t size, const CommunicatorOptions& options);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_COMMUNICATOR_SET_H_
