// Groups of processes, on one host or several. docs/hosts.md has the details.

#ifndef PARDEV_COLLECTIVES_PROCESS_GROUP_H_
#define PARDEV_COLLECTIVES_PROCESS_GROUP_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/collectives/communicator.h"

namespace pardev {
namespace internal::distributed {
class Connector;
}  // namespace internal::distributed

// Names the processes that a parallel device is to span. A plain value, which
// owns nothing. MPI is loaded at run time, and only if it is needed.
class ProcessGroup {
 public:
  // This process alone.
  ProcessGroup() = default;

  // The processes that mpirun or srun started together, or the world of an
  // application that has initialized MPI. Otherwise this process alone, and MPI
  // is not touched.
  //
  // Unless the application has done so, the first call initializes MPI, which
  // blocks until every process does. An exit with status 0 then waits for the
  // others and finalizes MPI, or gets status 1 if one of them is out of reach.
  static absl::StatusOr<ProcessGroup> World();

  // The processes of one of the application's intracommunicators, which must
  // stay valid while devices are being created from the result. `handle` is
  // MPI_Comm_c2f(communicator), or communicator.py2f() in mpi4py.
  static absl::StatusOr<ProcessGroup> FromMpiCommunicator(int handle);

  // This process's place, from 0, and the number of processes.
  int index() const { return index_; }
  int size() const { return size_; }

  // This process's place among those that the launcher started on its host,
  // whatever their group; 0 without a launcher. For choosing GPUs.
  static int IndexOnHost();

  // As FromMpiCommunicator takes it. Unset if MPI is not in use.
  std::optional<int> mpi_communicator() const { return mpi_communicator_; }

 private:
  friend class internal::distributed::Connector;

  int index_ = 0;
  int size_ = 1;
  std::optional<int> mpi_communicator_;
  internal::distributed::Connector* connector_ = nullptr;
};

struct MpiOptions {
  // Its names are those of this process's ranks.
  CommunicatorOptions communicator;
  // Combines values in rank order. All processes must agree on it.
  bool deterministic = false;
};

// Makes this process's `local_ranks` ranks of a group over host memory that
// spans `processes`, in whose order the ranks are numbered. Blocks until every
// process has called it. For one process alone, the group is that of
// CreateSharedMemoryCommunicators.
//
// A failure after data began to move may leave anything in the output, and may
// reach some ranks only in their next call. To recover from any failure, make
// new communicators in every process.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateMpiCommunicators(const ProcessGroup& processes, int local_ranks = 1,
                       const MpiOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_PROCESS_GROUP_H_
