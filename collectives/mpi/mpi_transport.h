#ifndef PARDEV_COLLECTIVES_MPI_MPI_TRANSPORT_H_
#define PARDEV_COLLECTIVES_MPI_MPI_TRANSPORT_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "collectives/mpi/copier.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/transfer.h"

namespace pardev::internal::mpi {

class Session;

using distributed::Coordinator;
using distributed::Membership;
using distributed::Message;
using distributed::MessagePtr;
using distributed::MessageType;
using distributed::PeerState;

uint32_t NewNonce();

// Messages go over a communicator of their own, and the data of collectives
// over a copy of it. The lock is the session's, one for the whole process. MPI
// does not report a death.
class MpiTransport final : public distributed::Transport {
 public:
  // Takes over `communicator`. `nonce` tells its messages from any that a freed
  // communicator left behind.
  MpiTransport(Session& session, Handle communicator,
               const Membership& membership, uint32_t nonce);

  // That of a coordinator that MPI's connector made.
  static MpiTransport& Of(const Coordinator& coordinator) {
    return static_cast<MpiTransport&>(coordinator.transport());
  }

  const Library& library() const { return library_; }

  BackendKind kind() const override { return BackendKind::kMpi; }
  absl::Status CheckOpen() const override;
  absl::Status status() const override { return status_; }
  void Send(int process, MessagePtr message) override;
  MessagePtr Receive() override;
  bool HasSent(MessageType type) override;
  PeerState StateOf(int process) const override {
    return left_[process] ? PeerState::kClosed : PeerState::kAlive;
  }
  void OnAgreement(uint64_t round, uint64_t /*number*/) override {
    trusted_in_ = round;
  }
  void OnSuspicion(uint64_t round) override {
    MarkUnfreeable();
    suspected_in_ = std::max(suspected_in_, round);
  }
  void OnDataAbandoned() override { MarkUnfreeable(); }
  std::unique_ptr<distributed::Mover> CreateMover(const Call& call, int process,
                                                  int channel) override;
  void Close() override;
  absl::Status AllGather(Coordinator& coordinator, absl::Span<std::byte> bytes,
                         absl::Span<const int> parts) override;
  std::unique_ptr<Backend> CreateBackend(Coordinator& coordinator,
                                         int rank) override;
  // In shared memory if every group can be, and `backend` allows it.
  absl::StatusOr<std::shared_ptr<Transport>> Branch(
      Coordinator& coordinator, const Membership* group,
      std::optional<BackendKind> backend) override;

  // A Coordinator::MoveData that has `start` begin that many requests on the
  // data's communicator, and waits for them. `start` returns MPI's result.
  static constexpr int kMaxRequests = 18;
  absl::Status Perform(Coordinator& coordinator, int requests,
                       absl::FunctionRef<int(Handle, Handle*)> start);

  // The rest is for the session, which keeps a transport until it is released.

  // Whether a process whose goodbye is due here may be out of reach. One that
  // has passed the suspicion on is alive.
  bool has_suspect() const;

  // Keeps the communicators from being freed, since work on them was given up.
  void MarkUnfreeable() { unfreeable_ = true; }

  // Says goodbye, if it has not.
  void SayGoodbye();
  bool closed() const { return closed_; }

  // After that: discards messages, and is true once no more are expected.
  bool Drain();

  // After that: gives back to MPI what it safely can. If false, MPI may still
  // use this object's memory.
  bool Release();

 private:
  struct Sending {
    MessagePtr message;
    Handle request = 0;
  };

  // `seed` is the same in every process.
  absl::StatusOr<Handle> MakeCommunicator(Coordinator& coordinator,
                                          const Membership* group,
                                          uint32_t seed);
  absl::StatusOr<Handle> Split(Coordinator& coordinator,
                               const Membership* group, uint32_t seed);
  absl::Status PauseCopiesEverywhere(Coordinator& coordinator, uint32_t seed,
                                     bool& paused);
  void ResumeCopies(bool& paused);
  bool HasCompleted(Handle& request);
  void RetireSends();
  absl::Status AwaitRequests(Coordinator::AwaitData await,
                             absl::Span<Handle> requests);
  absl::Status AwaitCopy(Coordinator::AwaitData await, Copier::Copy& copy);
  bool has_data_communicator() const {
    return data_ != nullptr && data_->made.value_or(false);
  }
  absl::Status RenewDataCommunicator(int generation,
                                     Coordinator::AwaitData await);

  Session& session_;
  const Library& library_;
  Handle communicator_;
  const uint32_t nonce_;
  TransferMemory transfer_memory_;
  std::vector<bool> left_;
  absl::Status status_;
  MessagePtr incoming_;  // Null unless a receive is posted.
  Handle receive_ = 0;
  std::vector<Sending> sending_;
  std::shared_ptr<Copier::Copy> data_;
  int data_generation_ = 0;
  uint64_t suspected_in_ = 0;
  uint64_t trusted_in_ = 1;
  std::vector<uint64_t> suspicions_heard_;  // The last round, by sender.
  bool unfreeable_ = false;
  bool closed_ = false;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_MPI_TRANSPORT_H_
