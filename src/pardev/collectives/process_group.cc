#include "pardev/collectives/process_group.h"

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/collectives/communicator.h"

namespace pardev {

absl::StatusOr<ProcessGroup> ProcessGroup::World() { return ProcessGroup(); }

absl::StatusOr<ProcessGroup> ProcessGroup::FromMpiCommunicator(int /*handle*/) {
  return absl::UnimplementedError("this build cannot use MPI");
}

int ProcessGroup::IndexOnHost() { return 0; }

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateMpiCommunicators(const ProcessGroup& /*processes*/, int local_ranks,
                       const MpiOptions& options) {
  return CreateSharedMemoryCommunicators(local_ranks, options.communicator);
}

}  // namespace pardev
