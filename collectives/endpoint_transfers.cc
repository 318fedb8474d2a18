// Endpoint's sends and receives.

#include <array>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/blocks.h"
#include "collectives/endpoint.h"
#include "collectives/mailboxes.h"
#include "collectives/remote_peers.h"
#include "collectives/rendezvous.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

using TransferState = PendingTransfer::State;

}  // namespace

absl::Status Endpoint::Transfer(Call* send, Call* receive) {
  return Observe(
      receive != nullptr ? *receive : *send, [&](Clock::time_point* met) {
        if (send != nullptr) PARDEV_RETURN_IF_ERROR(Admit(*send));
        if (receive != nullptr) {
          PARDEV_RETURN_IF_ERROR(Admit(*receive));
          if (receive->peer == kAnySource) {
            return Refuse(*receive, absl::InvalidArgumentError(
                                        "there is no rank -1; for any sender, "
                                        "start the receive and wait for it"));
          }
        }
        if (send != nullptr && receive != nullptr &&
            Overlap(send->input, send->bytes, receive->output,
                    receive->bytes)) {
          return Refuse(*receive,
                        absl::InvalidArgumentError(
                            "the output overlaps the data being sent"));
        }
        return MoveBetween(send, receive, met);
      });
}

absl::Status Endpoint::StartTransfer(Call& call, PendingTransfer& transfer) {
  PARDEV_RETURN_IF_ERROR(Admit(call));
  if (call.tag < 0) {
    return Refuse(call,
                  absl::InvalidArgumentError(absl::StrCat(
                      "the tag is ", call.tag, "; it must not be negative")));
  }
  if (backend_->uses_gpu_memory()) {
    return Refuse(call, absl::UnimplementedError(
                            "a transfer of GPU memory cannot be started; use a "
                            "blocking one, or a group from Split"));
  }
  return Post({&transfer});
}

absl::Status Endpoint::MoveBetween(const Call* send, const Call* receive,
                                   Clock::time_point* met) {
  const bool blocking = !group_->rank_table().IsAsynchronous(rank_);
  if (blocking) {
    if (absl::Status status = backend_->BeginTransfer(send, receive);
        !status.ok()) {
      return Refuse(receive != nullptr ? *receive : *send, status);
    }
    if (backend_->uses_gpu_memory() && backend_->local_transfers() == nullptr) {
      return absl::OkStatus();
    }
  }
  PendingTransfer sending = {send, rank_, blocking};
  PendingTransfer receiving = {receive, rank_, blocking};
  // The receive comes first: the sender has nothing to do but wait.
  const auto transfers = PendingTransfer::WithCalls(receiving, sending);
  absl::Status status = Post(transfers);
  status.Update(Finish(transfers, met));
  return status;
}

// In step d, each rank sends to the one d places ahead of it.
absl::Status Endpoint::MoveByTransfers(const Call& call,
                                       const CallContext& context) {
  const int size = context.global_size();
  const int own = global_rank();
  for (int distance = 0; distance < size && MovesData(call); ++distance) {
    const int to = (own + distance) % size;
    const int from = (own + size - distance) % size;
    const ByteRange given = InputBlock(call, context, own, to);
    const ByteRange taken = OutputBlock(call, context, from, own);
    const auto lengths = std::array{static_cast<int64_t>(given.size),
                                    static_cast<int64_t>(taken.size)};
    Call send = {{.kind = CallKind::kSend,
                  .peer = to,
                  .shape = {&lengths[0], 1},
                  .tag = kCollectiveTag}};
    Call receive = {{.kind = CallKind::kReceive,
                     .peer = from,
                     .shape = {&lengths[1], 1},
                     .tag = kCollectiveTag}};
    const bool sends = Gives(call, own) && Gets(call, to);
    const bool receives = Gives(call, from) && Gets(call, own);
    if (sends && given.size != 0) send.input = call.input + given.begin;
    if (receives && taken.size != 0) receive.output = call.output + taken.begin;
    send.bytes = given.size;
    receive.bytes = taken.size;
    send.row_bytes = receive.row_bytes = 1;
    const bool in_place = distance == 0 && send.input == receive.output;
    if (in_place || !(sends || receives)) continue;
    PARDEV_RETURN_IF_ERROR(
        MoveBetween(sends ? &send : nullptr, receives ? &receive : nullptr));
  }
  return absl::OkStatus();
}

absl::Status Endpoint::Post(Transfers transfers) {
  RemotePeers* const others = group_->others();
  const absl::Status status =
      others == nullptr
          ? group_->mailboxes().Post(transfers)
          : CatchExceptions([&] { return others->Post(transfers); });
  return status.ok() ? status : group_->Abort(status);
}

bool Endpoint::WaitFor(const PendingTransfer& transfer,
                       absl::Duration duration) {
  if (RemotePeers* const others = group_->others()) {
    return others->WaitFor(transfer, duration);
  }
  const auto decided = [&] {
    const TransferState state = transfer.state;
    return state == TransferState::kPosted
               ? group_->aborted() || CannotMatch(transfer)
               : state != TransferState::kMatched;
  };
  return group_->mailboxes().NotifierOf(rank_).Wait(decided, duration,
                                                    group_->may_spin());
}

absl::Status Endpoint::Finish(Transfers transfers, Clock::time_point* met) {
  absl::Status status;
  if (RemotePeers* const others = group_->others()) {
    status = CatchExceptions([&] { return others->Finish(transfers); });
    return status.ok() ? status : group_->Abort(status);
  }
  for (PendingTransfer* transfer : transfers) {
    status.Update(FinishAmongThreads(*transfer, *transfers.back(),
                                     std::exchange(met, nullptr)));
  }
  return status;
}

absl::Status Endpoint::FinishAmongThreads(PendingTransfer& transfer,
                                          const PendingTransfer& other,
                                          Clock::time_point* met) {
  if (!AwaitMatch(transfer, other)) return group_->status();
  if (met != nullptr) *met = Clock::now();
  Mailboxes& mailboxes = group_->mailboxes();
  const Call& call = *transfer.call;
  absl::Status status;
  if (transfer.blocking && !transfer.sends()) {
    status =
        backend_->local_transfers()->Receive(*transfer.counterpart->call, call);
    if (!status.ok()) status = Refuse(call, status);
    mailboxes.Complete(transfer);
    return status;
  }
  mailboxes.NotifierOf(rank_).Wait(
      [&] { return transfer.state == TransferState::kDone; },
      absl::InfiniteDuration(), group_->may_spin());
  if (transfer.blocking) status = backend_->local_transfers()->FinishSend(call);
  return status.ok() ? status : Refuse(call, status);
}

// Returns false, with the group aborted, if `transfer` was withdrawn. `other`
// is the other side of a SendReceive, or the same.
bool Endpoint::AwaitMatch(PendingTransfer& transfer,
                          const PendingTransfer& other) {
  const PendingTransfer* hopeless = nullptr;
  const auto decided = [&] {
    if (CannotMatch(other)) hopeless = &other;
    if (CannotMatch(transfer)) hopeless = &transfer;
    return hopeless != nullptr || transfer.state != TransferState::kPosted ||
           group_->aborted();
  };
  Mailboxes& mailboxes = group_->mailboxes();
  const bool in_time =
      mailboxes.NotifierOf(rank_).Wait(decided, timeout_, group_->may_spin());
  if (!group_->aborted() && (hopeless != nullptr || !in_time)) {
    const absl::Status cause = CatchExceptions([&] {
      if (in_time) {
        return AbsenceError(*hopeless->call, hopeless->call->peer,
                            hopeless->blocking);
      }
      const int peer = transfer.call->peer;
      return TimeoutError(
          *transfer.call,
          peer == kAnySource ? "a sender" : group_->rank_table().Label(peer));
    });
    group_->Abort(cause).IgnoreError();
  }
  return transfer.state >= TransferState::kMatched ||
         !mailboxes.Withdraw(transfer);
}

// A peer in the next collective stays there until this rank joins it, unless
// either has started calls.
bool Endpoint::CannotMatch(const PendingTransfer& transfer) const {
  const int peer = transfer.call->peer;
  const RankTable& rank_table = group_->rank_table();
  return peer != kAnySource &&
         (rank_table.HasLeft(peer, round_) ||
          (transfer.blocking &&
           group_->rendezvous().StateOf(peer, number_ + 1) ==
               Rendezvous::SlotState::kArrived &&
           !rank_table.IsAsynchronous(peer))) &&
         transfer.state == TransferState::kPosted;
}

}  // namespace pardev::internal
