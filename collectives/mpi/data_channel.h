#ifndef PARDEV_COLLECTIVES_MPI_DATA_CHANNEL_H_
#define PARDEV_COLLECTIVES_MPI_DATA_CHANNEL_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/mpi_transport.h"
#include "collectives/mpi/scratch.h"

namespace pardev::internal::mpi {

// About how much goes to MPI at a time. The same in every process.
size_t PieceBytes(const Membership& membership);

// Memory with a part for each process.
class Parts {
 public:
  // Lays the parts end to end.
  void Lay(int processes, absl::FunctionRef<size_t(int process)> bytes_of);
  std::byte* operator[](int process) const {
    return memory_.data() + offsets_[process];
  }

 private:
  friend class DataChannel;

  Scratch memory_;
  std::vector<int> counts_;
  std::vector<int> offsets_;  // And the end of the last.
};

// MPI's collectives, on memory of their own. MPI cannot cancel them, so one
// that fails keeps that memory for ever, and never sees the caller's.
//
// All are for a call that the processes have agreed on, and block as
// MpiTransport::Perform does. After an error the parts must be laid again.
class DataChannel {
 public:
  explicit DataChannel(Coordinator& coordinator);

  Parts& out() { return stage_->out; }
  Parts& in() { return stage_->in; }

  // Gives part j of process i's out() to part i of process j's in(). A
  // process's own parts are left alone.
  absl::Status AllToAll();

  // Within out(): each process, or `root`, has filled in its own part.
  absl::Status AllGather();
  absl::Status Broadcast(int root);

  // Reduces all of out() into in(): for kAllReduce everywhere, for kReduce in
  // `root`, and for kReduceScatter each process's part into its in()[0].
  absl::Status Reduce(CallKind kind, int root, Handle type, size_t type_bytes,
                      Handle operation);

 private:
  struct Stage {
    Parts out;
    Parts in;
  };

  absl::Status Perform(int requests,
                       absl::FunctionRef<int(Handle, Handle*)> start);
  absl::Status Swap(const Parts& from, int part, Parts& to);

  Coordinator& coordinator_;
  const Library& mpi_;
  const int index_;
  const int size_;
  std::unique_ptr<Stage> stage_;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_DATA_CHANNEL_H_
