#ifndef PARDEV_TOOLS_TELL_PEERS_H_
#define PARDEV_TOOLS_TELL_PEERS_H_

#include <algorithm>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "pardev/collectives/process_group.h"

namespace pardev::tools {

// For a program that fails before it creates its device: makes the job's other
// processes fail too, since srun would let them wait. Returns `error`.
inline absl::Status TellPeers(absl::Status error, int argc,
                              const char* const* argv) {
  // The command line may be what could not be parsed.
  if (std::count(argv, argv + argc, std::string_view("--alone")) > 0)
    return error;
  const absl::StatusOr<ProcessGroup> world = ProcessGroup::World();
  if (world.ok()) {
    internal::distributed::RefuseToJoin(*world, error, absl::Seconds(10))
        .IgnoreError();
  }
  return error;
}

}  // namespace pardev::tools

#endif  // PARDEV_TOOLS_TELL_PEERS_H_
