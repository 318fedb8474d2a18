#ifndef PARDEV_COLLECTIVES_REMOTE_PEERS_H_
#define PARDEV_COLLECTIVES_REMOTE_PEERS_H_

#include "absl/status/status.h"
#include "collectives/call.h"

namespace pardev::internal {

class Backend;
class LocalGroup;
class CallContext;

// What the failure rules need of the rest of a group that spans processes.
class RemotePeers {
 public:
  virtual ~RemotePeers() = default;

  // For the first rank of `group`, once all of its ranks have met. Blocks until
  // the ranks of every process are known to agree on the call. For an
  // all-gather, it fills in the group's rows.
  virtual absl::Status Agree(LocalGroup& group, const Call& call,
                             const CallContext& context, Backend& backend) = 0;

  // Passes an abort of `group` on. For any thread, and does not block.
  virtual void OnAbort(const LocalGroup& group, const absl::Status& cause) = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_REMOTE_PEERS_H_
