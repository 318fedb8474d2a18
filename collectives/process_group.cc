// Picks the transport of a group. No other file outside collectives/mpi/ names
// MPI's code.

#include "pardev/collectives/process_group.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "collectives/communicator_set.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/launch_environment.h"
#include "collectives/distributed/remote_agreement.h"
#include "collectives/mpi/bootstrap.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/session.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {

namespace distributed = internal::distributed;
namespace mpi = internal::mpi;

absl::StatusOr<ProcessGroup> ProcessGroup::World() {
  const std::optional<int> launched = distributed::LaunchedProcesses();
  if ((!distributed::WasLaunched() || launched == 1) &&
      !mpi::Session::IsInitialized()) {
    return ProcessGroup();
  }
  PARDEV_ASSIGN_OR_RETURN(mpi::Session* const session, mpi::Session::Get());
  const mpi::Library& library = session->library();
  int handle = 0;
  {
    const mpi::Session::Lock lock = session->Acquire();
    if (session->ended()) return mpi::Session::EndedError();
    handle = library.ToFortran(library.world);
  }
  PARDEV_ASSIGN_OR_RETURN(ProcessGroup world, FromMpiCommunicator(handle));
  if (world.size() > 1 || launched.value_or(1) == 1) return world;
  // Each would otherwise do the whole job alone, and believe it was the first.
  return absl::FailedPreconditionError(absl::StrCat(
      "the launcher started ", *launched, " processes, but ", library.file,
      " sees only this one; set PARDEV_MPI_LIBRARY to the launcher's own "
      "libmpi, or give srun the --mpi option that this one needs"));
}

absl::StatusOr<ProcessGroup> ProcessGroup::FromMpiCommunicator(int handle) {
  if (!mpi::Session::IsInitialized()) {
    return absl::FailedPreconditionError(
        "there is no MPI communicator, since the application has not "
        "initialized a shared library of Open MPI or MPICH");
  }
  PARDEV_ASSIGN_OR_RETURN(mpi::Session* const session, mpi::Session::Get());
  const mpi::Library& library = session->library();
  const mpi::Session::Lock lock = session->Acquire();
  if (session->ended()) return mpi::Session::EndedError();
  PARDEV_ASSIGN_OR_RETURN(const mpi::Handle communicator,
                          library.FromFortran(handle));
  int is_inter = 0;
  PARDEV_RETURN_IF_ERROR(
      library.Check(library.comm_test_inter(communicator, &is_inter),
                    "examining the communicator"));
  if (is_inter != 0) {
    return absl::InvalidArgumentError(
        "an intercommunicator is not one group; merge it first");
  }
  ProcessGroup group = mpi::MpiConnector().MakeGroup(0, 1);
  library.comm_rank(communicator, &group.index_);
  library.comm_size(communicator, &group.size_);
  group.mpi_communicator_ = handle;
  return group;
}

int ProcessGroup::IndexOnHost() { return distributed::LaunchedIndexOnHost(); }

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateMpiCommunicators(const ProcessGroup& processes, int local_ranks,
                       const MpiOptions& options) {
  if (processes.size() == 1) {
    return CreateSharedMemoryCommunicators(local_ranks, options.communicator);
  }
  const absl::Duration timeout = options.communicator.timeout;
  absl::StatusOr<std::vector<std::string>> names =
      internal::NamesOf(local_ranks, options.communicator);
  if (!names.ok())
    return distributed::RefuseToJoin(processes, names.status(), timeout);
  PARDEV_ASSIGN_OR_RETURN(
      const std::shared_ptr<distributed::Coordinator> coordinator,
      distributed::Join(
          processes,
          {.names = *std::move(names), .deterministic = options.deterministic},
          timeout));
  internal::CommunicatorSet comms = distributed::CreateHostCommunicatorSet(
      coordinator, options.deterministic, timeout);
  PARDEV_RETURN_IF_ERROR(coordinator->Commit());
  coordinator->Begin(1, "", timeout);
  coordinator->Bind(comms.group, 0);
  return std::move(comms.communicators);
}

}  // namespace pardev
