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
#include "collectives/remote_peers.h"
#include "collectives/rendezvous.h"
#include "collectives/started_calls.h"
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
  StartedCalls::Destroy(started_);
  group_->PassOnAbort();
  group_->Leave(rank_, std::numeric_limits<uint64_t>::max());
}

StartedCalls& Endpoint::BeginAsynchronous() {
  if (started_ == nullptr) started_ = std::make_unique<StartedCalls>(*this);
  group_->rank_table().SetAsynchronous(rank_, true);
  return *started_;
}

void Endpoint::FinishStartedCalls() {
  started_->FinishAll();
  group_->rank_table().SetAsynchronous(rank_, false);
}

void Endpoint::SetTimeout(absl::Duration timeout) {
  SetRound(round_, timeout, observer_);
  if (RemotePeers* const others = group_->others())
    others->set_timeout(timeout);
}

absl::Status Endpoint::Collective(Call& call) {
  if (started_ != nullptr) started_->AwaitQueue();
  return Observe(
      call, [&](Clock::time_point* met) { return RunCollective(call, met); });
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
  if (const absl::Status status = group_->status(); !status.ok()) {
    return group_->Abort(status);  // A related group may have told nobody.
  }
  group_->rank_table().Enter(rank_, call.kind);
  const absl::Status status =
      CheckCall(call, global_rank(), group_->global_size());
  return status.ok() ? status : Refuse(call, status);
}

absl::Status Endpoint::RunCollective(Call& call, Clock::time_point* met) {
  PARDEV_RETURN_IF_ERROR(Admit(call));
  if (call.kind < CallKind::kGather || call.kind > CallKind::kAllToAllUneven ||
      backend_->moves_every_kind()) {
    return RunAdmitted(call, met);
  }
  Call without_data = {call};
  without_data.input = without_data.output = nullptr;
  without_data.bytes = without_data.row_bytes = 0;
  PARDEV_RETURN_IF_ERROR(RunAdmitted(without_data, met));
  return MoveByTransfers(call, context());
}

inline absl::Status Endpoint::RunAdmitted(const Call& call,
                                          Clock::time_point* met) {
  std::byte* payload = group_->rendezvous().Post(rank_, ++number_, call);
  if (absl::Status status = backend_->Prepare(call, payload); !status.ok()) {
    return Refuse(call, status);
  }

  arrived_ = group_->rendezvous().Arrive(rank_, number_);
  if (group_->size() > 1 || !arrived_) {
    // Overlaps with the wait. The next call is likely to resemble this one.
    group_->rendezvous().PrefetchSlot(rank_, number_ + 1, call.bytes);
    group_->mailboxes().NotifyUnmatched();
    PARDEV_RETURN_IF_ERROR(AwaitPeers(call));
  }

  CallContext current = context();
  RemotePeers* const others = group_->others();
  absl::Status agreed =
      others == nullptr ? CheckPeersAgree(call) : current.RunOnLeader([&] {
        return others->Agree(*group_, call, current, *backend_);
      });
  if (met != nullptr) *met = Clock::now();
  if (!agreed.ok()) return agreed;
  const DefaultFloatMode default_mode;
  if (absl::Status status = backend_->Move(call, current); !status.ok()) {
    return Refuse(call, status);
  }
  if (call.kind == CallKind::kSplit) {
    return current.RunOnLeader([&] { return CreateSubgroups(current); });
  }
  return absl::OkStatus();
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
    return group_->Abort(CatchExceptions(
        [&] { return AbsenceError(call, first_missing, /*blocking=*/true); }));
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
  // Identical signatures agree, unless their rows must add up.
  bool identical = IsSameOnAllRanks(call.kind);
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

absl::Status Endpoint::AbsenceError(const Call& call, int peer,
                                    bool blocking) const {
  const RankTable& rank_table = group_->rank_table();
  // Not HasLeft, which a peer in another collective has too after an abort.
  if (!blocking ||
      group_->rendezvous().StateOf(peer, number_ + 1) != SlotState::kArrived) {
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
      "; find what holds that rank up",
      group_->has_relatives() ? ", which may be a wait in another group" : "",
      ", or raise the timeout"));
}

}  // namespace pardev::internal
