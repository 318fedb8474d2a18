#include "collectives/nccl/clique.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/operation.h"
#include "device_thread/errors.h"
#include "gpu/buffer.h"
#include "gpu/launch_counts.h"
#include "gpu/stream.h"
#include "gpu/waiting.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

absl::Status Clique::Start(absl::Duration timeout) {
  if (started_.load()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(tracker_->status());
  if (started_.load()) return absl::OkStatus();
  const absl::Status status = CatchExceptions([&] { return Connect(timeout); });
  if (!status.ok()) return tracker_->Fail(status);
  started_.store(true);
  return absl::OkStatus();
}

absl::Status Clique::Open(int rank, const StreamUse& use,
                          const LaunchOrder::Ticket& ticket,
                          const Deadline& deadline, WorkTracker::Kind kind) {
  Deadline waiting = deadline;
  PARDEV_RETURN_IF_ERROR(
      ticket.Await([&] { return waiting.Check(tracker_->label(rank)); }));
  PARDEV_RETURN_IF_ERROR(ticket.Follow(use.stream()));
  return tracker_->Open(rank, use.stream(), use.position(), deadline, kind);
}

absl::Status Clique::Close(int rank, const StreamUse& use,
                           const LaunchOrder::Ticket& ticket) {
  PARDEV_ASSIGN_OR_RETURN(const cuda::Signal end,
                          tracker_->Close(rank, use.stream()));
  ticket.Lead(use.stream(), end);
  return absl::OkStatus();
}

absl::Status Clique::Transfer(const Call& send, const Call& receive,
                              const Deadline& deadline) {
  const int from = receive.peer;
  const int to = send.peer;
  const StreamUse& source = transfer_use(from);
  const StreamUse& target = transfer_use(to);
  const std::scoped_lock lock(mutex_);
  const LaunchOrder::Ticket ticket(*launch_order_);
  PARDEV_RETURN_IF_ERROR(
      Open(from, source, ticket, deadline, WorkTracker::Kind::kTransfer));
  PARDEV_RETURN_IF_ERROR(
      Open(to, target, ticket, deadline, WorkTracker::Kind::kTransfer));
  target.DependOn(source);
  cuda::CommitUse(target.stream(), receive.output, target.position());
  // NCCL connects two ranks on first use, so each end may wait for the other.
  connection(from).Submit({Send(send.input, send.bytes, to)}, source.stream());
  connection(to).Submit({Receive(receive.output, receive.bytes, from)},
                        target.stream());
  absl::Status status = connection(from).AwaitEnqueued(deadline);
  status.Update(connection(to).AwaitEnqueued(deadline));
  PARDEV_RETURN_IF_ERROR(status);
  PARDEV_RETURN_IF_ERROR(Close(from, source, ticket));
  return Close(to, target, ticket);
}

// The wait is brief, since the peer's SendReceive may need more of this rank.
void Clique::CountTransfer(int rank, int peer) {
  if (peer == rank || peer < 0 || std::cmp_greater_equal(peer, gpus_.size()))
    return;
  const std::scoped_lock lock(mutex_);
  auto& counts = transfers_[std::minmax(rank, peer)];
  if (counts == nullptr)
    counts = std::make_shared<cuda::LaunchCounts>(2, cuda::kGrace);
  counts->Add(rank < peer ? 0 : 1);
}

absl::Status Clique::Connect(absl::Duration timeout) {
  const Library& library = *LoadLibrary();
  const int size = static_cast<int>(gpus_.size());
  Placement place = placement_.value_or(Placement{.size = size});
  if (!placement_) {
    PARDEV_ASSIGN_OR_RETURN(place.id, CreateNcclId());
  }
  for (int rank = 0; rank < size; ++rank) {
    const Connection::Config config = {
        .library = &library,
        .id = std::bit_cast<ncclUniqueId>(place.id),
        .rank = place.first_rank + rank,
        .size = place.size,
        .gpu = gpus_[rank],
        .tracker = tracker_,
        .local_rank = rank,
        .timeout = timeout,
        .launch_order = placement_ ? nullptr : launch_order_};
    PARDEV_ASSIGN_OR_RETURN(connections_[rank], Connection::Create(config));
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal::nccl
