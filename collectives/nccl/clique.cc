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
  PARDEV_RETURN_IF_ERROR(ledger_->status());
  if (started_.load()) return absl::OkStatus();
  const absl::Status status =
      CatchExceptions([&] { return CreateLinks(timeout); });
  if (!status.ok()) return ledger_->Fail(status);
  started_.store(true);
  return absl::OkStatus();
}

absl::Status Clique::Open(int rank, const Turn::Claim& claim,
                          const Deadline& deadline, Ledger::Kind kind) {
  Deadline waiting = deadline;
  PARDEV_RETURN_IF_ERROR(
      claim.Await([&] { return waiting.Check(ledger_->label(rank)); }));
  const StreamUse& mine = uses_[rank];
  PARDEV_RETURN_IF_ERROR(claim.Follow(mine.stream()));
  return ledger_->Open(rank, mine.stream(), mine.position(), deadline, kind);
}

absl::Status Clique::Close(int rank, const Turn::Claim& claim) {
  cuda::Stream& stream = uses_[rank].stream();
  PARDEV_ASSIGN_OR_RETURN(cuda::Mark end, ledger_->Close(rank, stream));
  claim.Lead(stream, std::move(end));
  return absl::OkStatus();
}

absl::Status Clique::Transfer(const Call& send, const Call& receive,
                              const Deadline& deadline) {
  const int from = receive.peer;
  const int to = send.peer;
  cuda::Stream& source = uses_[from].stream();
  cuda::Stream& stream = uses_[to].stream();
  const std::scoped_lock lock(mutex_);
  const Turn::Claim claim(*turn_);
  PARDEV_RETURN_IF_ERROR(Open(from, claim, deadline, Ledger::Kind::kTransfer));
  PARDEV_RETURN_IF_ERROR(Open(to, claim, deadline, Ledger::Kind::kTransfer));
  uses_[to].DependOn(uses_[from]);
  cuda::CommitUse(stream, receive.output, uses_[to].position());
  // NCCL connects two ranks on first use, so each end may wait for the other.
  link(from).Submit({Send(send.input, send.bytes, to)}, source);
  link(to).Submit({Receive(receive.output, receive.bytes, from)}, stream);
  absl::Status status = link(from).AwaitEnqueued(deadline);
  status.Update(link(to).AwaitEnqueued(deadline));
  PARDEV_RETURN_IF_ERROR(status);
  PARDEV_RETURN_IF_ERROR(Close(from, claim));
  return Close(to, claim);
}

absl::Status Clique::CreateLinks(absl::Duration timeout) {
  const Library& library = *LoadLibrary();
  const int size = static_cast<int>(gpus_.size());
  Placement place = placement_.value_or(Placement{.size = size});
  if (!placement_) {
    PARDEV_ASSIGN_OR_RETURN(place.id, CreateNcclId());
  }
  for (int rank = 0; rank < size; ++rank) {
      PARDEV_ASSIGN_OR_RETURN(links_[rank], Link::Create({.library = &library,
                                                          .id = std::bit_cast<ncclUniqueId>(place.id),
                                                          .rank = place.first_rank + rank,
                                                          .size = place.size,
                                                          .gpu = gpus_[rank],
                                                          .ledger = ledger_,
                                                          .account = rank,
                                                          .timeout = timeout,
                                                          .turn = placement_ ? nullptr : turn_}));
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal::nccl
