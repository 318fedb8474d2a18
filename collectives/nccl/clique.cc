#include "collectives/nccl/clique.h"

#include <bit>
#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/operation.h"
#include "device_thread/errors.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

absl::Status Clique::Start(absl::Duration timeout) {
  if (started_.load()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  PARDEV_RETURN_IF_ERROR(tracker_->status());
  if (started_.load()) return absl::OkStatus();
  const absl::Status status =
      CatchExceptions([&] { return CreateCommThreads(timeout); });
  if (!status.ok()) return tracker_->Fail(status);
  started_.store(true);
  return absl::OkStatus();
}

absl::Status Clique::Open(int rank, const LaunchOrder::Ticket& ticket,
                          const Deadline& deadline, WorkTracker::Kind kind) {
  Deadline waiting = deadline;
  PARDEV_RETURN_IF_ERROR(
      ticket.Await([&] { return waiting.Check(tracker_->label(rank)); }));
  const StreamUse& mine = uses_[rank];
  PARDEV_RETURN_IF_ERROR(ticket.Follow(mine.stream()));
  return tracker_->Open(rank, mine.stream(), mine.position(), deadline, kind);
}

absl::Status Clique::Close(int rank, const LaunchOrder::Ticket& ticket) {
  cuda::Stream& stream = uses_[rank].stream();
  PARDEV_ASSIGN_OR_RETURN(cuda::Mark end, tracker_->Close(rank, stream));
  ticket.Lead(stream, std::move(end));
  return absl::OkStatus();
}

absl::Status Clique::Transfer(const Call& send, const Call& receive,
                              const Deadline& deadline) {
  const int from = receive.peer;
  const int to = send.peer;
  cuda::Stream& source = uses_[from].stream();
  cuda::Stream& stream = uses_[to].stream();
  const std::scoped_lock lock(mutex_);
  const LaunchOrder::Ticket ticket(*launch_order_);
  PARDEV_RETURN_IF_ERROR(
      Open(from, ticket, deadline, WorkTracker::Kind::kTransfer));
  PARDEV_RETURN_IF_ERROR(
      Open(to, ticket, deadline, WorkTracker::Kind::kTransfer));
  uses_[to].DependOn(uses_[from]);
  cuda::CommitUse(stream, receive.output, uses_[to].position());
  // NCCL connects two ranks on first use, so each end may wait for the other.
  comm_thread(from).Submit({Send(send.input, send.bytes, to)}, source);
  comm_thread(to).Submit({Receive(receive.output, receive.bytes, from)},
                         stream);
  absl::Status status = comm_thread(from).AwaitEnqueued(deadline);
  status.Update(comm_thread(to).AwaitEnqueued(deadline));
  PARDEV_RETURN_IF_ERROR(status);
  PARDEV_RETURN_IF_ERROR(Close(from, ticket));
  return Close(to, ticket);
}

absl::Status Clique::CreateCommThreads(absl::Duration timeout) {
  const Library& library = *LoadLibrary();
  const int size = static_cast<int>(gpus_.size());
  Placement place = placement_.value_or(Placement{.size = size});
  if (!placement_) {
    PARDEV_ASSIGN_OR_RETURN(place.id, CreateNcclId());
  }
  for (int rank = 0; rank < size; ++rank) {
    const CommThread::Config config = {
        .library = &library,
        .id = std::bit_cast<ncclUniqueId>(place.id),
        .rank = place.first_rank + rank,
        .size = place.size,
        .gpu = gpus_[rank],
        .tracker = tracker_,
        .local_rank = rank,
        .timeout = timeout,
        .launch_order = placement_ ? nullptr : launch_order_};
    PARDEV_ASSIGN_OR_RETURN(comm_threads_[rank], CommThread::Create(config));
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal::nccl
