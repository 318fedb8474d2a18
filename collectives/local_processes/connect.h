// The ways in which the processes of one host find their shared memory. Whether
// they share a host is settled by trying.

#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_CONNECT_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_CONNECT_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/roster_member.h"
#include "collectives/local_processes/local_transport.h"
#include "pardev/collectives/store.h"

namespace pardev::internal::local {

// Both make a root for a RootConnector, as process `index` of `size`.

// By what their launcher calls their `job`. Blocks until process 0 has come, or
// for `timeout`.
absl::StatusOr<std::shared_ptr<distributed::Coordinator>> ConnectByName(
    const std::string& job, int index, int size, absl::Duration timeout);

// Blocks until all have come, or for `timeout`. What earlier groups have left
// in `store` does no harm.
absl::StatusOr<std::shared_ptr<distributed::Coordinator>> ConnectByStore(
    Store& store, int index, int size, absl::Duration timeout);

// For the group that all call `name`, among the processes of `generation`. Its
// waits end when that does. Does not block.
std::shared_ptr<distributed::Connector> ConnectorIn(
    const distributed::RosterMember& member, uint32_t generation,
    const std::string& name, int index, int size);

struct Attempt {
  // Why some group cannot share memory. The same in every process.
  absl::Status status;
  std::shared_ptr<LocalTransport> transport;
};

// Transport::Branch, from a transport of any kind.
absl::StatusOr<Attempt> TryBranch(distributed::Coordinator& parent,
                                  const distributed::Membership* group);

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_CONNECT_H_
