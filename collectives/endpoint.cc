#include "collectives/endpoint.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/agreement.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/local_group.h"
#include "collectives/mailboxes.h"
#include "collectives/remote_peers.h"
#include "collectives/rendezvous.h"
#include "device_thread/errors.h"
#include "device_thread/float_mode.h"
#include "device_thread/notifier.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

using SlotState = Rendezvous::SlotState;

Endpoint::Endpoint(std::shared_ptr<LocalGroup> group, int rank,
                   std::unique_ptr<Backend> backend, absl::Duration timeout)
    : group_(std::move(group)),
      rank_(rank),
      backend_(std::move(backend)),
      timeout_(timeout) {
  backend_->set_timeout(timeout);
}

Endpoint::~Endpoint() {
  group_->Leave(rank_, std::numeric_limits<uint64_t>::max());
}

template <typename Body>
absl::Status Endpoint::Observe(const Signature& call, Body body) {
  if (observer_ == nullptr) return body();
  const Clock::time_point start = Clock::now();
  met_ = Clock::time_point::max();
  absl::Status status = body();
  observer_->OnCall(rank_, call, start, std::min(met_, Clock::now()), status);
  return status;
}

void Endpoint::MarkMet() {
  if (observer_ != nullptr) met_ = Clock::now();
}

absl::Status Endpoint::Collective(Call& call) {
  return Observe(call, [&] { return RunCollective(call); });
}

absl::Status Endpoint::Transfer(Call* send, Call* receive) {
  return Observe(receive != nullptr ? *receive : *send,
                 [&] { return RunTransfer(send, receive); });
}

absl::Status Endpoint::Refuse(const Signature& call,
                              const absl::Status& error) {
  return group_->Abort(CatchExceptions([&] {
    return WithContext(error, absl::StrCat(call.ToString(), " on ",
                                           group_->rank_table().Label(rank_)));
  }));
}

absl::Status Endpoint::Admit(Call& call) {
  // After a failure, peers may still be reading this rank's slots.
  PARDEV_RETURN_IF_ERROR(group_->status());
  group_->rank_table().Enter(rank_, call.kind);
  const absl::Status status =
      CheckCall(call, global_rank(), group_->global_size());
  return status.ok() ? status : Refuse(call, status);
}

absl::Status Endpoint::RunCollective(Call& call) {
  PARDEV_RETURN_IF_ERROR(Admit(call));
  std::byte* payload = group_->rendezvous().Post(rank_, ++number_, call);
  if (absl::Status status = backend_->Prepare(call, payload); !status.ok()) {
    return Refuse(call, status);
  }
  arrived_ = group_->rendezvous().Arrive(rank_, number_);
  // Overlaps with the wait. The next call is likely to resemble this one.
  group_->rendezvous().PrefetchSlot(rank_, number_ + 1, call.bytes);
  group_->mailboxes().NotifyUnmatched();
  PARDEV_RETURN_IF_ERROR(AwaitPeers(call));
  CallContext current = context();
  RemotePeers* const others = group_->others();
  absl::Status agreed =
      others == nullptr ? CheckPeersAgree(call) : current.RunOnLeader([&] {
        return others->Agree(*group_, call, current, *backend_);
      });
  MarkMet();
  if (!agreed.ok()) return agreed;
  const DefaultFloatMode default_mode;
  const absl::Status status = backend_->Move(call, current);
  return status.ok() ? status : Refuse(call, status);
}

absl::Status Endpoint::AwaitPeers(const Call& call) {
  int first_missing = 0;
  ArrivalState arrival = CheckArrivals(first_missing);
  if (arrival == ArrivalState::kComplete) {
    group_->arrivals().NotifyAll();  // The last rank to arrive gets here.
    return absl::OkStatus();
  }
  const auto decided = [&] {
    arrival = CheckArrivals(first_missing);
    return arrival != ArrivalState::kOpen;
  };
  group_->arrivals().Wait(decided, timeout_, group_->may_spin());
  if (arrival == ArrivalState::kComplete) return absl::OkStatus();

  if (arrival == ArrivalState::kOpen) {
    const absl::Status timeout = CatchExceptions([&] {
      const std::string missing = group_->rank_table().Labels([&](int rank) {
        return group_->rendezvous().StateOf(rank, number_) !=
               SlotState::kArrived;
      });
      return missing.empty() ? absl::OkStatus() : TimeoutError(call, missing);
    });
    if (timeout.ok()) return absl::OkStatus();
    group_->Abort(timeout).IgnoreError();
    // The last rank may have arrived first, and be using this one's buffers.
    if (CheckArrivals(first_missing) == ArrivalState::kComplete) {
      return absl::OkStatus();
    }
  } else if (arrival == ArrivalState::kPeerExited && !group_->aborted()) {
    // The group was whole after that rank left, so it did not leave because of
    // an abort, as others may have by now.
    return group_->Abort(
        CatchExceptions([&] { return AbsenceError(call, first_missing); }));
  }
  return group_->status();
}

Endpoint::ArrivalState Endpoint::CheckArrivals(int& first_missing) const {
  ArrivalState arrival = ArrivalState::kComplete;
  for (int rank = first_missing; rank < group_->size(); ++rank) {
    const SlotState slot_state =
        rank == rank_ && arrived_ ? SlotState::kArrived
                                  : group_->rendezvous().StateOf(rank, number_);
    if (slot_state == SlotState::kClosed) return ArrivalState::kAborted;
    if (slot_state == SlotState::kExpected) {
      if (HasExited(rank)) {
        first_missing = rank;
        return ArrivalState::kPeerExited;
      }
      arrival = ArrivalState::kOpen;
    } else if (arrival == ArrivalState::kComplete) {
      first_missing = rank + 1;
    }
  }
  return arrival;
}

bool Endpoint::HasExited(int rank) const {
  // In this order, since a rank may arrive, finish and leave at any moment.
  return group_->rank_table().HasLeft(rank, round_) &&
         group_->rendezvous().StateOf(rank, number_) != SlotState::kArrived;
}

absl::Status Endpoint::CheckPeersAgree(const Call& call) const {
  const Rendezvous& rendezvous = group_->rendezvous();
  // Identical signatures agree, except that an all-gather's must add up.
  bool identical = call.kind != CallKind::kAllGather;
  for (int rank = 0; identical && rank < group_->size(); ++rank) {
    identical = rank == rank_ || rendezvous.HasPosted(rank, number_, call);
  }
  if (identical) return absl::OkStatus();
  const absl::Status status = CatchExceptions([&] {
    return CheckAgreement(group_->rank_table(), [&](int rank) {
      return rendezvous.SignatureOf(rank, number_);
    });
  });
  return status.ok() ? status : group_->Abort(status);
}

absl::Status Endpoint::RunTransfer(Call* send, Call* receive) {
  if (send != nullptr) PARDEV_RETURN_IF_ERROR(Admit(*send));
  if (receive != nullptr) PARDEV_RETURN_IF_ERROR(Admit(*receive));
  if (send != nullptr && receive != nullptr &&
      Overlap(send->input, send->bytes, receive->output, receive->bytes)) {
    return Refuse(*receive, absl::InvalidArgumentError(
                                "the output overlaps the data being sent"));
  }
  if (absl::Status prepared = backend_->BeginTransfer(send, receive);
      !prepared.ok()) {
    return Refuse(receive != nullptr ? *receive : *send, prepared);
  }
  LocalTransfers* const transfers = backend_->local_transfers();
  if (transfers == nullptr) return absl::OkStatus();
  Mailboxes& mailboxes = group_->mailboxes();
  absl::Status status =
      CatchExceptions([&] { return mailboxes.Post(rank_, send, receive); });
  if (!status.ok()) status = group_->Abort(status);

  // The receive comes first: the sender has nothing to do but wait.
  if (receive != nullptr) {
    if (AwaitMatch(*receive, send)) {
      MarkMet();
      const absl::Status moved =
          transfers->Receive(mailboxes.SendOf(receive->peer), *receive);
      if (!moved.ok()) status = Refuse(*receive, moved);
      mailboxes.Complete(receive->peer, rank_);
    } else {
      status = group_->status();
    }
  }
  if (send != nullptr) {
    if (!AwaitMatch(*send, nullptr)) return group_->status();
    const auto received = [&] {
      return mailboxes.StateOf(rank_, CallKind::kSend) ==
             Mailboxes::State::kIdle;
    };
    mailboxes.NotifierOf(rank_).Wait(received, absl::InfiniteDuration(),
                                     group_->may_spin());
    const absl::Status finished = transfers->FinishSend(*send);
    if (!finished.ok()) status = Refuse(*send, finished);
  }
  return status;
}

// Returns false, with the group aborted, if `call` was withdrawn. `other` is
// the other side of a SendReceive, or null.
bool Endpoint::AwaitMatch(const Call& call, const Call* other) {
  const Call* hopeless = nullptr;
  const auto decided = [&] {
    for (const Call* half : {other, &call}) {
      if (CannotMatch(half)) hopeless = half;
    }
    return hopeless != nullptr || !IsUnmatched(call) || group_->aborted();
  };
  const bool in_time = group_->mailboxes().NotifierOf(rank_).Wait(
      decided, timeout_, group_->may_spin());
  if (!group_->aborted() && (hopeless != nullptr || !in_time)) {
    const absl::Status cause = CatchExceptions([&] {
      return in_time
                 ? AbsenceError(*hopeless, hopeless->peer)
                 : TimeoutError(call, group_->rank_table().Label(call.peer));
    });
    group_->Abort(cause).IgnoreError();
  }
  return !IsUnmatched(call) || !group_->mailboxes().Withdraw(rank_, call.kind);
}

bool Endpoint::IsUnmatched(const Call& call) const {
  return group_->mailboxes().StateOf(rank_, call.kind) ==
         Mailboxes::State::kPosted;
}

// A peer in the next collective stays there until this rank joins it.
bool Endpoint::CannotMatch(const Call* call) const {
  return call != nullptr &&
         (group_->rank_table().HasLeft(call->peer, round_) ||
          group_->rendezvous().StateOf(call->peer, number_ + 1) ==
              SlotState::kArrived) &&
         IsUnmatched(*call);
}

absl::Status Endpoint::AbsenceError(const Call& call, int peer) const {
  const RankTable& rank_table = group_->rank_table();
  // Not HasLeft, which a peer in another collective has too after an abort.
  if (group_->rendezvous().StateOf(peer, number_ + 1) != SlotState::kArrived) {
    return PeerExitedError(rank_table, rank_, call, peer);
  }
  return CheckSameCall(rank_table, rank_, call, peer,
                       group_->rendezvous().SignatureOf(peer, number_ + 1));
}

absl::Status Endpoint::TimeoutError(const Call& call,
                                    const std::string& missing) const {
  return absl::DeadlineExceededError(absl::StrCat(
      call.ToString(), " timed out after ", absl::FormatDuration(timeout_),
      " waiting for ", missing, "; ", group_->rank_table().LastCalls(round_),
      "; find what holds that rank up, or raise the timeout"));
}

}  // namespace pardev::internal
