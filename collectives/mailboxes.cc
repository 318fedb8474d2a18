#include "collectives/mailboxes.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/agreement.h"
#include "collectives/blocks.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

absl::Status Mailboxes::Post(Transfers transfers) {
  absl::InlinedVector<PendingTransfer*, 2> to_deliver;
  absl::Status status = CatchExceptions([&] {
    const std::scoped_lock lock(mutex_);
    for (PendingTransfer* transfer : transfers) {
      PARDEV_RETURN_IF_ERROR(CheckRoomForTransfer(ListOf(*transfer).size()));
      Add(*transfer);
      PARDEV_ASSIGN_OR_RETURN(PendingTransfer* const receive,
                              TryMatch(*transfer));
      if (receive != nullptr) to_deliver.push_back(receive);
    }
    return CheckNoCycle(transfers[0]->rank);
  });
  for (PendingTransfer* receive : to_deliver) {
    CopyBytes(receive->call->output, receive->counterpart->call->input,
              receive->call->bytes);
    Complete(*receive);
  }
  return status;
}

bool Mailboxes::Withdraw(PendingTransfer& transfer) {
  const std::scoped_lock lock(mutex_);
  if (transfer.state == PendingTransfer::State::kPosted) {
    Remove(transfer, PendingTransfer::State::kIdle);
  }
  return transfer.state == PendingTransfer::State::kIdle;
}

void Mailboxes::Complete(PendingTransfer& receive) {
  for (PendingTransfer* transfer : {receive.counterpart, &receive}) {
    Notifier& changed = NotifierOf(transfer->rank);
    transfer->state = PendingTransfer::State::kDone;  // Now it may be gone.
    changed.NotifyAll();
  }
}

std::vector<PendingTransfer*>& Mailboxes::ListOf(
    const PendingTransfer& transfer) {
  return transfer.sends() ? boxes_[transfer.call->peer].sends
                          : boxes_[transfer.rank].receives;
}

void Mailboxes::Add(PendingTransfer& transfer) {
  ListOf(transfer).push_back(&transfer);
  if (transfer.blocking) {
    boxes_[transfer.rank].blocked_in[transfer.sends()] = &transfer;
  }
  transfer.state = PendingTransfer::State::kPosted;
  ++unmatched_;
}

void Mailboxes::Remove(PendingTransfer& transfer,
                       PendingTransfer::State state) {
  std::vector<PendingTransfer*>& list = ListOf(transfer);
  list.erase(std::ranges::find(list, &transfer));
  if (transfer.blocking) {
    boxes_[transfer.rank].blocked_in[transfer.sends()] = nullptr;
  }
  --unmatched_;
  transfer.state = state;
}

absl::StatusOr<PendingTransfer*> Mailboxes::TryMatch(
    PendingTransfer& transfer) {
  const bool sends = transfer.sends();
  Box& box = boxes_[sends ? transfer.call->peer : transfer.rank];
  for (PendingTransfer* other : sends ? box.receives : box.sends) {
    PendingTransfer& send = sends ? transfer : *other;
    PendingTransfer& receive = sends ? *other : transfer;
    if (!receive.Takes(send.rank, send.call->tag)) continue;
    PARDEV_RETURN_IF_ERROR(
        CheckTransfer(rank_table_, send.rank, *send.call, *receive.call));
    receive.peer = send.rank;
    receive.counterpart = &send;
    PendingTransfer* const to_deliver = receive.blocking ? nullptr : &receive;
    // The send first: once the receive is matched, the receiver may complete
    // it.
    Remove(send, PendingTransfer::State::kMatched);
    Remove(receive, PendingTransfer::State::kMatched);
    box.changed.NotifyAll();
    return to_deliver;
  }
  return nullptr;
}

// A blocked rank posts nothing new until its peer does, so a cycle of such
// ranks never moves.
absl::Status Mailboxes::CheckNoCycle(int rank) const {
  absl::FixedArray<bool> reached(boxes_.size(), false);
  absl::InlinedVector<int, 16> frontier = {rank};
  while (!frontier.empty()) {
    const int waiter = frontier.back();
    frontier.pop_back();
    for (const PendingTransfer* transfer : boxes_[waiter].blocked_in) {
      if (transfer == nullptr) continue;
      const int peer = transfer->call->peer;
      if (peer == rank) {
        return DeadlockError(rank_table_, waiter, *transfer->call, peer);
      }
      if (!reached[peer]) frontier.push_back(peer);
      reached[peer] = true;
    }
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
