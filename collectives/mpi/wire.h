#ifndef PARDEV_COLLECTIVES_MPI_WIRE_H_
#define PARDEV_COLLECTIVES_MPI_WIRE_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/message.h"

namespace pardev::internal::mpi {

using MessagePtr = std::unique_ptr<Message>;

// A process's neighbours are 1, 2 and 3 places ahead of it, then 4, 8 and 12,
// and so on. News that each passes to its neighbours reaches everyone in a step
// per power of this, and gets round a process that has stopped.
inline constexpr int kRadix = 4;

// One process's messages to and from the others, over a communicator of its
// own. Those from one process arrive in order. Nothing here waits. Every call
// needs the session's lock.
class Wire {
 public:
  // Takes over `communicator`. `job` tells its messages from any that a freed
  // communicator left behind.
  Wire(const Library& library, Handle communicator, int index, int size,
       uint32_t job);

  Handle communicator() const { return communicator_; }
  int index() const { return index_; }
  int size() const { return size_; }

  // How many places ahead each neighbour is, nearest first.
  absl::Span<const int> distances() const { return distances_; }
  int Ahead(int distance) const { return (index_ + distance) % size_; }
  int Behind(int distance) const { return (index_ + size_ - distance) % size_; }

  // OK, or MPI's first error, after which nothing more is sent or received.
  const absl::Status& status() const { return status_; }

  MessagePtr Compose(const Message::Header& header);
  void Recycle(MessagePtr message) { spare_.push_back(std::move(message)); }

  MessagePtr Copy(const Message& message);

  void Send(int process, MessagePtr message);
  void Send(int process, const Message& message) {
    Send(process, Copy(message));
  }
  void SendToNeighbours(const Message& message);

  // The next message, or null. Lets MPI make progress.
  MessagePtr Receive();

  // Whether MPI needs this process no more to deliver the votes sent so far.
  bool HasSentVotes();

  // Whether all that `process` will ever send has been received. Known only of
  // processes whose neighbour this one is.
  bool HasLeft(int process) const { return left_[process]; }

  // Say that some process may be out of reach since `round`, as a notice that
  // is received may too, and that all processes have voted in `round`.
  void Doubt(uint64_t round) { doubted_in_ = std::max(doubted_in_, round); }
  void Trust(uint64_t round) { trusted_in_ = round; }

  // Whether that process may be one whose goodbye is due here. One that has
  // passed the doubt on is alive.
  bool in_doubt() const;

  // Keeps the communicator from being freed, since work on it was given up.
  void Taint() { tainted_ = true; }

  // Says goodbye, if it has not.
  void Close();
  bool closed() const { return closed_; }

  // After Close: discards messages, and is true once no more are expected.
  bool Drain();

  // After Close: gives back to MPI what it safely can. If false, MPI may still
  // use this object's memory.
  bool Release();

 private:
  struct Sending {
    MessagePtr message;
    Handle request = 0;
  };

  MessagePtr TakeSpare();
  bool HasCompleted(Handle& request);
  void RetireSends();

  const Library& library_;
  Handle communicator_;
  const int index_;
  const int size_;
  const uint32_t job_;
  std::vector<int> distances_;
  std::vector<bool> left_;
  absl::Status status_;
  MessagePtr incoming_;  // Null unless a receive is posted.
  Handle receive_ = 0;
  std::vector<Sending> sending_;
  std::vector<MessagePtr> spare_;
  uint64_t doubted_in_ = 0;
  uint64_t trusted_in_ = 1;
  std::vector<uint64_t> doubts_heard_;  // The last round, by sender.
  bool tainted_ = false;
  bool closed_ = false;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_WIRE_H_
