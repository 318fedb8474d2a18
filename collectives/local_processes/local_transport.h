#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_LOCAL_TRANSPORT_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_LOCAL_TRANSPORT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_processes/attachment.h"
#include "collectives/local_processes/links.h"
#include "collectives/local_processes/piece_pool.h"
#include "collectives/local_processes/staging.h"

namespace pardev::internal::local {

// Between the processes of one host, through memory that they share.
class LocalTransport final : public distributed::Transport {
 public:
  explicit LocalTransport(std::unique_ptr<Attachment> attachment);

  BackendKind kind() const override { return BackendKind::kSharedMemory; }
  absl::Status CheckOpen() const override { return absl::OkStatus(); }
  absl::Status status() const override { return links_.status(); }
  void Send(int process, distributed::MessagePtr message) override;
  distributed::MessagePtr Receive() override;
  void SendCopy(int process, const distributed::Message& message) override;
  bool ReceiveVote(int process, const distributed::Message::Header& own,
                   distributed::Message& vote) override;
  bool HasSent(distributed::MessageType type) override {
    return links_.Flush(type);
  }
  void Pause(Lock& lock, distributed::Waiter& waiter) override;
  distributed::PeerState StateOf(int process) const override;
  std::optional<int> FindDeath(uint64_t round, uint64_t number) const override;
  void OnAgreement(uint64_t round, uint64_t number) override;
  void OnSuspicion(uint64_t round) override;
  std::unique_ptr<distributed::Mover> CreateMover(const Call& call, int process,
                                                  int channel) override {
    return pieces_.CreateMover(call, process, channel);
  }
  void Close() override;

  absl::Status AllGather(distributed::Coordinator& coordinator,
                         absl::Span<std::byte> bytes,
                         absl::Span<const int> parts) override {
    return staging_.AllGather(coordinator, bytes, parts);
  }
  absl::StatusOr<std::shared_ptr<Transport>> Branch(
      distributed::Coordinator& coordinator,
      const distributed::Membership* group,
      std::optional<BackendKind> backend) override;
  std::unique_ptr<Backend> CreateBackend(distributed::Coordinator& coordinator,
                                         int rank) override;

  // Whether a process may be out of reach: one was suspected since the last
  // agreement, and some process has neither heard of that nor closed. Needs no
  // lock.
  bool has_suspect() const;

 private:
  ProcessState& own() const { return segment_.state(index()); }
  uint32_t ShowCpu();
  bool SharesCpu();

  std::mutex own_mutex_;
  const std::unique_ptr<Attachment> attachment_;
  const Segment& segment_;
  Links links_;
  PiecePool pieces_;
  Staging staging_;
};

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_LOCAL_TRANSPORT_H_
