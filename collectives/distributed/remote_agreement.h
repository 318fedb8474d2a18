#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_REMOTE_AGREEMENT_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_REMOTE_AGREEMENT_H_

#include <memory>

#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/local_group.h"

namespace pardev::internal::distributed {

// A new group of this process's ranks. It keeps `coordinator` alive, which
// votes on its calls, and hears of its abort.
std::shared_ptr<LocalGroup> CreateGroupIn(
    std::shared_ptr<Coordinator> coordinator);

// Those ranks with the back end of the coordinator's transport.
CommunicatorSet CreateHostCommunicatorSet(
    const std::shared_ptr<Coordinator>& coordinator, absl::Duration timeout);

// The same for communicators that no execution uses: their whole life is
// round 1.
CommunicatorSet CreateLastingCommunicatorSet(
    const std::shared_ptr<Coordinator>& coordinator, absl::Duration timeout);

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_REMOTE_AGREEMENT_H_
