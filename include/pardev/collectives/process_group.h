// Groups of processes, on one host or several. See docs/processes.md.

#ifndef PARDEV_COLLECTIVES_PROCESS_GROUP_H_
#define PARDEV_COLLECTIVES_PROCESS_GROUP_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/store.h"

namespace pardev {
namespace internal::distributed {
class Connector;
}  // namespace internal::distributed

// Names the processes that a parallel device is to span. Copies are cheap, and
// share one connection. MPI is loaded at run time, and only if it is needed.
class ProcessGroup {
 public:
  // This process alone.
  ProcessGroup() = default;

  // The processes that pardev_run, torchrun, mpirun or srun started together,
  // or the world of an application that has initialized MPI. Otherwise this
  // process alone, as is a subprocess of one that has called this.
  // FAILED_PRECONDITION for a launch that pardev cannot join.
  //
  // Under mpirun, or srun on several hosts, the first call initializes MPI
  // unless the application has, which blocks until every process does. An exit
  // with status 0 then waits for the others and finalizes MPI, or gets status 1
  // if one of them is out of reach. In a spare of pardev_run, it blocks until
  // the spare has been given a rank. No other call blocks.
  static absl::StatusOr<ProcessGroup> World();

  // Process `index` of `size` on one host, for an application with its own
  // launcher. Blocks until all have called it with the same `store`, or for
  // `timeout`. Afterwards the store is not needed, and may serve another group.
  static absl::StatusOr<ProcessGroup> FromStore(
      Store& store, int index, int size,
      absl::Duration timeout = kDefaultTimeout);

  // The processes of one of the application's intracommunicators, which must
  // stay valid while devices are being created from the result. `handle` is
  // MPI_Comm_c2f(communicator), or communicator.py2f() in mpi4py.
  static absl::StatusOr<ProcessGroup> FromMpiCommunicator(int handle);

  // This process's place, from 0, and the number of processes.
  int index() const { return index_; }
  int size() const { return size_; }

  // This process's place among those that the launcher started on its host,
  // whatever their group; 0 without a launcher. For choosing GPUs. Call World()
  // first, or it knows only the common launchers.
  static int IndexOnHost();

  // As FromMpiCommunicator takes it. Unset if MPI is not in use.
  std::optional<int> mpi_communicator() const { return mpi_communicator_; }

 private:
  friend class internal::distributed::Connector;

  int index_ = 0;
  int size_ = 1;
  std::optional<int> mpi_communicator_;
  std::shared_ptr<internal::distributed::Connector> connector_;
};

// After `error` from a call across the processes of World(), under `pardev_run
// --max-replacements`: blocks until the process at fault has been replaced.
// Make new devices and communicators then, as the newcomer does. The old ones
// are of no more use, but their tensors stay readable.
//
// Returns `error` if no replacement can mend it or none will come, as under any
// other launcher; and ABORTED in a process that has itself been replaced.
//
// If `error` is a timeout, or this call has waited for `timeout`, the processes
// that do not make it too are silent: the launcher kills and replaces them.
absl::Status Rejoin(const absl::Status& error,
                    absl::Duration timeout = kDefaultTimeout);

struct ProcessOptions {
  // Its names are those of this process's ranks.
  CommunicatorOptions communicator;
  // Combines values in rank order, as shared memory always does. All processes
  // must agree on this and the next.
  bool deterministic = false;
  // kSharedMemory or kMpi. Unset, the first if the processes share a host.
  std::optional<BackendKind> backend;
};

// Makes this process's `local_ranks` ranks of a group over host memory that
// spans `processes`, in whose order the ranks are numbered. Blocks until every
// process has called it, or for the timeout. For one process alone, the group
// is that of CreateSharedMemoryCommunicators.
//
// A failure after data began to move may leave anything in the output, and may
// reach some ranks only in their next call. To recover from any failure, make
// new communicators in every process.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateCommunicators(
    const ProcessGroup& processes, int local_ranks = 1,
    const ProcessOptions& options = {});

struct MpiOptions {
  CommunicatorOptions communicator;
  bool deterministic = false;
};

// CreateCommunicators with the back end kMpi, if the processes have MPI.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateMpiCommunicators(const ProcessGroup& processes, int local_ranks = 1,
                       const MpiOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_PROCESS_GROUP_H_
