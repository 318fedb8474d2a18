#ifndef PARDEV_COLLECTIVES_REMOTE_PEERS_H_
#define PARDEV_COLLECTIVES_REMOTE_PEERS_H_

#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/pending_transfer.h"

namespace pardev::internal {

class Backend;
class LocalGroup;
class CallContext;
struct CommunicatorSet;

// What the failure rules need of the rest of a group that spans processes.
class RemotePeers {
 public:
  virtual ~RemotePeers() = default;

  // For the first rank of `group`, once all of its ranks have met. Blocks until
  // the ranks of every process are known to agree on the call. It fills
  // in the group's shared details.
  virtual absl::Status Agree(LocalGroup& group, const Call& call,
                             const CallContext& context, Backend& backend) = 0;

  // Passes an abort of `group` on. For any thread, and does not block.
  virtual void OnAbort(const LocalGroup& group, const absl::Status& cause) = 0;

  // For the first rank, in a split that has been agreed. Each of `groups` lists
  // ranks. Blocks, and gives this process's part of each that spans processes.
  virtual absl::StatusOr<std::vector<CommunicatorSet>> Split(
      absl::Span<const std::vector<int>> groups, absl::Duration timeout) = 0;

  // The rest are for any thread, and are those of distributed::Coordinator.
  virtual absl::Status Post(Transfers transfers) = 0;
  virtual bool WaitFor(const PendingTransfer& transfer,
                       absl::Duration duration) = 0;
  virtual absl::Status Finish(Transfers transfers) = 0;
  virtual void DriveTransfers(const std::stop_token& stop) = 0;
  virtual bool is_waiting() const = 0;
  virtual void Poll() = 0;
  virtual void set_timeout(absl::Duration timeout) = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_REMOTE_PEERS_H_
