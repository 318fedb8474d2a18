#ifndef PARDEV_COLLECTIVES_MPI_COPIER_H_
#define PARDEV_COLLECTIVES_MPI_COPIER_H_

#include <list>
#include <memory>

#include "absl/status/statusor.h"
#include "collectives/mpi/library.h"

namespace pardev::internal::mpi {

// Copies communicators for the whole process, and keeps that apart from splits.
// MPI_Comm_split blocks with the session's lock held, and Open MPI may first
// finish a copy that has begun. That copy could be waiting for a process whose
// own split keeps it from beginning.
//
// Every call needs the session's lock, and none blocks.
class Copier {
 public:
  struct Copy {
    Handle parent = 0;
    Handle handle = 0;  // Valid once it is made.
    Handle request = 0;
    bool begun = false;
    bool given_up = false;  // Its owner sets this, once a wait for it fails.
    absl::StatusOr<bool> made = false;
  };

  explicit Copier(const Library& library) : library_(library) {}

  // Begins MPI_Comm_idup now, or at Resume if paused. The copy goes on even if
  // the caller drops it, and `parent` must outlive it.
  std::shared_ptr<Copy> Start(Handle parent);

  // Whether `copy` is made. Lets MPI make progress.
  absl::StatusOr<bool> Test(Copy& copy);

  // For a split: holds new copies back until Resume. False if another split has
  // paused them, or a copy is unfinished. One that was given up may never
  // finish. Open MPI gets past one such copy for each later one that it makes.
  bool TryPause();
  void Resume();
  bool paused() const { return paused_; }

 private:
  const Library& library_;
  bool paused_ = false;
  std::list<std::shared_ptr<Copy>> unfinished_;  // In the order of Start.
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_COPIER_H_
