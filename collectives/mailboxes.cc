#include "collectives/mailboxes.h"

#include <mutex>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "collectives/agreement.h"
#include "collectives/call.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

absl::Status Mailboxes::Post(int rank, const Call* send, const Call* receive) {
  const std::scoped_lock lock(mutex_);
  for (const Call* call : {send, receive}) {
    if (call == nullptr) continue;
    Request& request = boxes_[rank].requests[Index(call->kind)];
    request.call = call;
    request.state = State::kPosted;
    ++unmatched_;
  }
  if (send != nullptr) PARDEV_RETURN_IF_ERROR(TryMatch(rank, send->peer));
  if (receive != nullptr) PARDEV_RETURN_IF_ERROR(TryMatch(receive->peer, rank));
  return CheckNoCycle(rank);
}

bool Mailboxes::Withdraw(int rank, CallKind kind) {
  const std::scoped_lock lock(mutex_);
  Request& request = boxes_[rank].requests[Index(kind)];
  if (request.state != State::kPosted) return false;
  request.state = State::kIdle;
  --unmatched_;
  return true;
}

void Mailboxes::Complete(int sender, int receiver) {
  boxes_[receiver].requests[Index(CallKind::kReceive)].state = State::kIdle;
  boxes_[sender].requests[Index(CallKind::kSend)].state = State::kIdle;
  boxes_[sender].changed.NotifyAll();
}

absl::Status Mailboxes::TryMatch(int sender, int receiver) {
  Request& send = boxes_[sender].requests[Index(CallKind::kSend)];
  Request& receive = boxes_[receiver].requests[Index(CallKind::kReceive)];
  if (send.state != State::kPosted || receive.state != State::kPosted ||
      send.call->peer != receiver || receive.call->peer != sender) {
    return absl::OkStatus();
  }
  PARDEV_RETURN_IF_ERROR(CheckTransfer(rank_table_, *send.call, *receive.call));
  // The send first: once the receive is matched, the receiver may complete it.
  send.state = State::kMatched;
  receive.state = State::kMatched;
  unmatched_ -= 2;
  boxes_[receiver].changed.NotifyAll();
  return absl::OkStatus();
}

// A rank with an unmatched call posts nothing new until its peer does, so a
// cycle of such ranks never moves.
absl::Status Mailboxes::CheckNoCycle(int rank) const {
  absl::FixedArray<bool> reached(boxes_.size(), false);
  absl::InlinedVector<int, 16> frontier = {rank};
  while (!frontier.empty()) {
    const int waiter = frontier.back();
    frontier.pop_back();
    for (const Request& request : boxes_[waiter].requests) {
      if (request.state != State::kPosted) continue;
      const int peer = request.call->peer;
      if (peer == rank)
        return DeadlockError(rank_table_, waiter, *request.call);
      if (!reached[peer]) frontier.push_back(peer);
      reached[peer] = true;
    }
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
