// What the protocol needs of the way in which processes reach each other.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_TRANSPORT_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_TRANSPORT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/distributed/message.h"
#include "device_thread/poller.h"
#include "pardev/collectives/backend_kind.h"

namespace pardev::internal::distributed {

class Coordinator;
class Membership;

// A process's neighbours are 1, 2 and 3 places ahead of it, then 4, 8 and 12,
// and so on. News that each passes to its neighbours reaches everyone in a step
// per power of this, and gets round a process that has stopped.
inline constexpr int kRadix = 4;

// A process is closed or dead only once all that will come from it has been
// received. A transport that cannot see a death leaves the process alive.
enum class PeerState : uint8_t { kAlive, kClosed, kDead };

// The memory of plain records, for an AllGather.
template <typename Record>
absl::Span<std::byte> BytesOf(std::vector<Record>& records) {
  return {reinterpret_cast<std::byte*>(records.data()),
          records.size() * sizeof(Record)};
}

// Moves the data of a send or a receive that has matched, under the transport's
// lock. Once destroyed, it leaves the call's buffer alone.
class Mover {
 public:
  virtual ~Mover() = default;

  // Does not block. Returns whether the data has got any further.
  virtual absl::StatusOr<bool> Advance() = 0;
  virtual bool finished() const = 0;
};

// The state of one wait for other processes.
struct Waiter {
  Poller poller;
  std::optional<uint32_t> alarm = {};  // For the transport.
};

// One process's connection to the others of a group. Unless it says otherwise,
// a call needs the lock and does not block.
class Transport {
 public:
  using Lock = std::unique_lock<std::mutex>;

  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  Lock Acquire() { return Lock(mutex_); }

  int index() const { return index_; }
  int size() const { return size_; }

  // How many places ahead each neighbour is, nearest first.
  absl::Span<const int> distances() const { return distances_; }
  int Ahead(int distance) const { return Wrap(index_ + distance); }
  int Behind(int distance) const { return Wrap(index_ + size_ - distance); }

  // Messages come from a pool, and go back to it.
  MessagePtr Compose(const Message::Header& header);
  MessagePtr Copy(const Message& message);
  void Recycle(MessagePtr message) { spare_.push_back(std::move(message)); }

  void SendToNeighbours(const Message& message);

  virtual BackendKind kind() const = 0;

  // An error once this process has begun to exit. Only Close may follow.
  virtual absl::Status CheckOpen() const = 0;

  // OK, or the first error, after which nothing more is sent or received.
  virtual absl::Status status() const = 0;

  // Messages from one process to another arrive in order. Sets their source.
  virtual void Send(int process, MessagePtr message) = 0;

  // The next message, or null.
  virtual MessagePtr Receive() = 0;

  // Two short cuts for votes. The second fills in `vote` if that is the next
  // message from `process`, with the round and number of `own`. It may always
  // decline.
  virtual void SendCopy(int process, const Message& message) {
    Send(process, Copy(message));
  }
  virtual bool ReceiveVote(int /*process*/, const Message::Header& /*own*/,
                           Message& /*vote*/) {
    return false;
  }

  // Whether all messages of `type` will arrive without this process's help.
  virtual bool HasSent(MessageType type) = 0;

  // Between the polls of a wait: lets the lock go for a moment.
  virtual void Pause(Lock& lock, Waiter& waiter);

  // Known at least of the processes whose neighbour this one is.
  virtual PeerState StateOf(int process) const = 0;

  // A process that has died, unless it had seen vote `number` of `round`
  // agreed. The others need no more of it for that vote.
  virtual std::optional<int> FindDeath(uint64_t /*round*/,
                                       uint64_t /*number*/) const {
    return std::nullopt;
  }

  // How the rounds go: all processes have cast vote `number`; some process may
  // be out of reach; data may be on its way that nobody will receive.
  virtual void OnAgreement(uint64_t /*round*/, uint64_t /*number*/) {}
  virtual void OnSuspicion(uint64_t /*round*/) {}
  virtual void OnDataAbandoned() {}

  // For `call`, whose other end is in `process`. The receiver chooses
  // `channel`, from 1, and has no other transfer on it.
  virtual std::unique_ptr<Mover> CreateMover(const Call& call, int process,
                                             int channel) = 0;

  // Tells the neighbours that this process will send nothing more.
  virtual void Close() = 0;

  // The rest are called without the lock.

  // Fills in the other processes' `parts` of `bytes`, which lie end to end. For
  // a call that has been agreed; it blocks as Coordinator::MoveData does.
  virtual absl::Status AllGather(Coordinator& coordinator,
                                 absl::Span<std::byte> bytes,
                                 absl::Span<const int> parts) = 0;

  // Makes the transport of a `group` of these processes. For a call that has
  // been agreed, in every process; it blocks likewise. Their groups do not
  // overlap, and one that is in none passes and gets null. `backend` may force
  // a kind.
  virtual absl::StatusOr<std::shared_ptr<Transport>> Branch(
      Coordinator& coordinator, const Membership* group,
      std::optional<BackendKind> backend) = 0;

  // What moves the host memory of the local `rank`.
  virtual std::unique_ptr<Backend> CreateBackend(Coordinator& coordinator,
                                                 int rank) = 0;

 protected:
  // `mutex` must outlive the transport, and may serve others too.
  Transport(int index, int size, std::mutex& mutex);

 private:
  int Wrap(int place) const { return place < size_ ? place : place - size_; }

  const int index_;
  const int size_;
  std::mutex& mutex_;
  std::vector<int> distances_;
  std::vector<MessagePtr> spare_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_TRANSPORT_H_
