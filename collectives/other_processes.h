#ifndef PARDEV_COLLECTIVES_OTHER_PROCESSES_H_
#define PARDEV_COLLECTIVES_OTHER_PROCESSES_H_

#include "absl/status/status.h"
#include "collectives/call.h"

namespace pardev::internal {

class Backend;
class Group;
class Meeting;

// What the failure rules need of the rest of a group that spans processes.
class OtherProcesses {
 public:
  virtual ~OtherProcesses() = default;

  // For the first rank of `group`, once all of its ranks have met. Blocks until
  // the ranks of every process are known to agree on the call. For an
  // all-gather, it fills in the group's rows.
  virtual absl::Status ObtainConsent(Group& group, const Call& call,
                                     const Meeting& meeting,
                                     Backend& backend) = 0;

  // Passes an abort of `group` on. For any thread, and does not block.
  virtual void OnAbort(const Group& group, const absl::Status& cause) = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_OTHER_PROCESSES_H_
