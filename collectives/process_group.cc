// Picks the transport of a group. No other file outside collectives/mpi/ names
// MPI's code.

#include "pardev/collectives/process_group.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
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
#include "collectives/distributed/root_connector.h"
#include "collectives/distributed/roster.h"
#include "collectives/distributed/roster_member.h"
#include "collectives/local_processes/connect.h"
#include "collectives/mpi/bootstrap.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/session.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {

namespace {

namespace distributed = internal::distributed;
namespace local = internal::local;
namespace mpi = internal::mpi;
using distributed::Launch;
using distributed::RootConnector;
using distributed::RosterMember;

// That of World(), once it has one. It is never destroyed.
std::atomic<const RootConnector*> world_connector = nullptr;

absl::StatusOr<ProcessGroup> MpiWorld() {
  const bool was_initialized = mpi::Session::IsInitialized();
  PARDEV_ASSIGN_OR_RETURN(mpi::Session* const session, mpi::Session::Get());
  const mpi::Library& library = session->library();
  int handle = 0;
  {
    const mpi::Session::Lock lock = session->Acquire();
    if (session->ended()) return mpi::Session::EndedError();
    handle = library.ToFortran(library.world);
  }
  PARDEV_ASSIGN_OR_RETURN(ProcessGroup world,
                          ProcessGroup::FromMpiCommunicator(handle));
  const int launched =
      distributed::ReadLaunch().value_or(Launch()).size.value_or(1);
  if (world.size() == 1 && launched > 1) {
    // Each would otherwise do the whole job alone, and believe it was the
    // first.
    return absl::FailedPreconditionError(absl::StrCat(
        "the launcher started ", launched, " processes, but ", library.file,
        " sees only this one; set PARDEV_MPI_LIBRARY to the launcher's own "
        "libmpi, or give srun the --mpi option that this one needs"));
  }
  if (world.size() == 1) return world;
  auto& connector =
      static_cast<RootConnector&>(distributed::Connector::Of(world));
  world_connector.store(&connector);
  // All processes are here now. Later, one that has exited could not say so.
  if (!was_initialized)
    PARDEV_RETURN_IF_ERROR(connector.ConnectRoot(kDefaultTimeout));
  return world;
}

ProcessGroup OneHostWorld(const Launch& launch) {
  static const auto* const world = [&] {
    auto connector = std::make_shared<RootConnector>(RootConnector::Options{
        .connect_root =
            [launch](absl::Duration timeout) {
              return local::ConnectByName(launch.job, launch.index,
                                          *launch.size, timeout);
            },
        .with_mpi = launch.has_mpi ? MpiWorld : nullptr});
    world_connector.store(connector.get());
    return new ProcessGroup(RootConnector::MakeGroup(
        std::move(connector), launch.index, *launch.size));
  }();
  return *world;
}

ProcessGroup ReplaceableWorld(const RosterMember& member) {
  static const auto* const world = [&] {
    const int size = member.roster().size;
    if (size == 1) return new ProcessGroup();
    const auto connector_of = [member, size](uint32_t generation) {
      return local::ConnectorIn(member, generation, "world", member.rank(),
                                size);
    };
    return new ProcessGroup(RootConnector::MakeGroup(
        std::make_shared<distributed::GenerationConnector>(member,
                                                           connector_of),
        member.rank(), size));
  }();
  return *world;
}

}  // namespace

absl::StatusOr<ProcessGroup> ProcessGroup::World() {
  PARDEV_ASSIGN_OR_RETURN(const RosterMember* const member,
                          RosterMember::OfThisProcess());
  if (member != nullptr) return ReplaceableWorld(*member);
  // A spare's subprocess has no RANK.
  if (std::getenv(distributed::kIncarnationVariable) != nullptr &&
      !distributed::ClaimLaunch())
    return ProcessGroup();
  PARDEV_ASSIGN_OR_RETURN(Launch launch, distributed::ReadLaunch());
  if (launch.size == 1) launch = {};
  if (launch.kind != Launch::Kind::kNone && !distributed::ClaimLaunch()) {
    return ProcessGroup();
  }

  // MPI's world is not that of a launcher which knows nothing of MPI.
  if (launch.kind == Launch::Kind::kOneHost && !launch.has_mpi)
    return OneHostWorld(launch);
  if (mpi::Session::IsInitialized()) return MpiWorld();
  if (launch.kind == Launch::Kind::kNone) return ProcessGroup();
  if (launch.kind == Launch::Kind::kOneHost ||
      (!launch.job.empty() && !mpi::LoadLibrary().ok())) {
    return OneHostWorld(launch);
  }
  return MpiWorld();
}

absl::StatusOr<ProcessGroup> ProcessGroup::FromStore(Store& store, int index,
                                                     int size,
                                                     absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(internal::CheckTimeout(timeout));
  if (index < 0 || index >= size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no process ", index, " among ", size, "; they count from 0"));
  }
  if (size == 1) return ProcessGroup();
  auto connector = std::make_shared<RootConnector>(RootConnector::Options{
      // Called only below.
      .connect_root = [&store, index, size](absl::Duration limit) {
        return local::ConnectByStore(store, index, size, limit);
      }});
  PARDEV_RETURN_IF_ERROR(connector->ConnectRoot(timeout));
  return RootConnector::MakeGroup(std::move(connector), index, size);
}

absl::StatusOr<ProcessGroup> ProcessGroup::FromMpiCommunicator(int handle) {
  if (!mpi::Session::IsInitialized()) {
    return absl::FailedPreconditionError(
        "there is no MPI communicator, since the application has not "
        "initialized a shared library of Open MPI or MPICH");
  }
  PARDEV_ASSIGN_OR_RETURN(mpi::Session* const session, mpi::Session::Get());
  const mpi::Library& library = session->library();
  mpi::Session::Lock lock = session->Acquire();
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
  ProcessGroup group;
  library.comm_rank(communicator, &group.index_);
  library.comm_size(communicator, &group.size_);
  group.mpi_communicator_ = handle;
  lock.unlock();
  if (group.size_ > 1)
    distributed::ClaimLaunch();  // So that a subprocess stands alone.
  PARDEV_ASSIGN_OR_RETURN(
      group.connector_,
      mpi::ConnectorOf(*session, communicator, group.index_, group.size_));
  return group;
}

int ProcessGroup::IndexOnHost() {
  if (const RosterMember* member =
          RosterMember::OfThisProcess().value_or(nullptr))
    return member->rank();
  const RootConnector* const connector = world_connector.load();
  const std::optional<int> index =
      connector != nullptr ? connector->index_on_host() : std::nullopt;
  return index ? *index : distributed::LaunchedIndexOnHost().value_or(0);
}

absl::Status Rejoin(const absl::Status& error, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(internal::CheckTimeout(timeout));
  if (error.ok())
    return absl::InvalidArgumentError(
        "Rejoin needs the error that a call has returned");
  PARDEV_ASSIGN_OR_RETURN(const RosterMember* const member,
                          RosterMember::OfThisProcess());
  return member != nullptr ? member->Rejoin(error, timeout) : error;
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateCommunicators(
    const ProcessGroup& processes, int local_ranks,
    const ProcessOptions& options) {
  const absl::Duration timeout = options.communicator.timeout;
  absl::StatusOr<std::vector<std::string>> names =
      internal::NamesOf(local_ranks, options.communicator);
  const BackendKind backend =
      options.backend.value_or(BackendKind::kSharedMemory);
  if (backend != BackendKind::kSharedMemory && backend != BackendKind::kMpi) {
    names = absl::InvalidArgumentError(
        absl::StrCat("the back end \"", BackendName(backend),
                     "\" does not take host memory; leave it unset"));
  }
  if (!names.ok())
    return distributed::RefuseToJoin(processes, names.status(), timeout);
  if (processes.size() == 1)
    return CreateSharedMemoryCommunicators(local_ranks, options.communicator);
  PARDEV_ASSIGN_OR_RETURN(
      const std::shared_ptr<distributed::Coordinator> coordinator,
      distributed::Join(processes,
                        {.names = *std::move(names),
                         .backend = options.backend,
                         .deterministic = options.deterministic},
                        timeout));
  PARDEV_RETURN_IF_ERROR(coordinator->Commit());
  return distributed::CreateLastingCommunicatorSet(coordinator, timeout)
      .communicators;
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateMpiCommunicators(const ProcessGroup& processes, int local_ranks,
                       const MpiOptions& options) {
  ProcessOptions all = {options.communicator, options.deterministic};
  if (processes.mpi_communicator()) all.backend = BackendKind::kMpi;
  return CreateCommunicators(processes, local_ranks, all);
}

}  // namespace pardev
