#ifndef PARDEV_COLLECTIVES_MPI_SESSION_H_
#define PARDEV_COLLECTIVES_MPI_SESSION_H_

#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/local_processes/local_transport.h"
#include "collectives/mpi/copier.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/mpi_transport.h"
#include "device_thread/fork_guard.h"

namespace pardev::internal::mpi {

// This process's use of MPI, from its initialization to its end, whoever does
// either. There is one, which is never destroyed.
class Session {
 public:
  using Lock = std::unique_lock<std::mutex>;

  // Whether the application or an earlier call has initialized MPI.
  static bool IsInitialized();

  // Loads MPI. If nobody has, initializes it, which blocks until every process
  // does, and has it finalized at exit.
  static absl::StatusOr<Session*> Get();

  const Library& library() const { return library_; }
  Copier& copier() { return copier_; }
  bool forked() const { return fork_guard_.forked(); }

  // Every call of MPI is made under this lock, after a look at ended().
  Lock Acquire() { return Lock(mutex_); }
  std::mutex& mutex() { return mutex_; }
  bool ended() const { return ended_; }
  static absl::Status EndedError();

  // Keeps `transport` until it has been closed and the other processes have
  // closed theirs, so that destroying a device need not wait. Both need the
  // lock.
  void Adopt(std::shared_ptr<MpiTransport> transport);
  void ReleaseClosedTransports();

  // Both need the lock. The end waits for a split that has entered its barrier,
  // since the others may pass it and enter MPI_Comm_split.
  void BeginSplit() { ++splits_; }
  void EndSplit() { --splits_; }

  // Both need the lock. Says whether some process may never come to
  // MPI_Finalize.
  void SuspectTheOthers(bool suspected) { suspects_all_ = suspected; }
  // Lets a transport of the same processes say so too.
  void Watch(std::shared_ptr<const local::LocalTransport> transport) {
    watched_.push_back(std::move(transport));
  }

  // Open MPI 4.1's mpirun can deadlock or crash if it must end a job while a
  // process is inside MPI_Finalize. So where pardev has initialized MPI in all
  // processes, they first meet at a barrier on `communicator`, a copy of the
  // world that the session takes over. The first returns true to one caller,
  // who is to make that copy. Both need the lock.
  bool ClaimExitBarrier() { return std::exchange(wants_exit_barrier_, false); }
  void SetExitBarrier(Handle communicator) {
    exit_communicator_ = communicator;
  }

 private:
  Session(const Library& library, bool owns_mpi)
      : library_(library), copier_(library), wants_exit_barrier_(owns_mpi) {}

  static absl::StatusOr<Session*> Start();
  static void AtExit(int exit_status, void* session);

  // Stops using MPI, and gives a suspected process `patience` to come to its
  // exit. True if this call has ended the session and MPI_Finalize may follow.
  bool End(absl::Duration patience);

  // All three need the lock, which the last two let go while they pause.
  bool HasSuspect() const;
  bool MeetAtExit(Lock& lock, absl::Duration patience);
  void AwaitGoodbyes(Lock& lock);

  const Library& library_;
  const ForkGuard fork_guard_;
  std::mutex mutex_;
  Copier copier_;
  int splits_ = 0;
  bool ended_ = false;
  bool suspects_all_ = false;
  bool wants_exit_barrier_;
  std::optional<Handle> exit_communicator_;
  std::vector<std::shared_ptr<MpiTransport>> transports_;
  std::vector<std::shared_ptr<const local::LocalTransport>> watched_;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_SESSION_H_
