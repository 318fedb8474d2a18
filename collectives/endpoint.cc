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
#include "collectives/group.h"
#include "collectives/mailboxes.h"
#include "collectives/other_processes.h"
#include "collectives/rendezvous.h"
#include "device_thread/errors.h"
#include "device_thread/float_mode.h"
#include "device_thread/notifier.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

using Presence = Rendezvous::Presence;

Endpoint::Endpoint(std::shared_ptr<Group> group, int rank,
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
                                           group_->roster().Label(rank_)));
  }));
}

absl::Status Endpoint::Admit(Call& call) {
  // After a failure, peers may still be reading this rank's slots.
  PARDEV_RETURN_IF_ERROR(group_->status());
  group_->roster().Enter(rank_, call.kind);
  const absl::Status status =
      CheckCall(call, global_rank(), group_->global_size());
  return status.ok() ? status : Refuse(call, status);
}

absl::Status Endpoint::RunCollective(Call& call) {
  PARDEV_RETURN_IF_ERROR(Admit(call));
  std::byte* note = group_->rendezvous().Post(rank_, ++number_, call);
  if (absl::Status status = backend_->Prepare(call, note); !status.ok()) {
    return Refuse(call, status);
  }
  arrived_ = group_->rendezvous().Arrive(rank_, number_);
  // Overlaps with the wait. The next call is likely to resemble this one.
  group_->rendezvous().PrefetchSlot(rank_, number_ + 1, call.bytes);
  group_->mailboxes().NotifyUnmatched();
  PARDEV_RETURN_IF_ERROR(AwaitPeers(call));
  Meeting current = meeting();
  OtherProcesses* const others = group_->others();
  absl::Status agreed =
      others == nullptr ? CheckPeersAgree(call) : current.RunOnLeader([&] {
        return others->ObtainConsent(*group_, call, current, *backend_);
      });
  MarkMet();
  if (!agreed.ok()) return agreed;
  const FloatModeScope default_mode;
  const absl::Status status = backend_->Move(call, current);
  return status.ok() ? status : Refuse(call, status);
}

absl::Status Endpoint::AwaitPeers(const Call& call) {
  int first_missing = 0;
  Attendance attendance = TakeAttendance(first_missing);
  if (attendance == Attendance::kComplete) {
    group_->arrivals().NotifyAll();  // The last rank to arrive gets here.
    return absl::OkStatus();
  }
  const auto decided = [&] {
    attendance = TakeAttendance(first_missing);
    return attendance != Attendance::kOpen;
  };
  group_->arrivals().Wait(decided, timeout_, group_->may_spin());
  if (attendance == Attendance::kComplete) return absl::OkStatus();

  if (attendance == Attendance::kOpen) {
    const absl::Status timeout = CatchExceptions([&] {
      const std::string missing = group_->roster().Labels([&](int rank) {
        return group_->rendezvous().PresenceOf(rank, number_) !=
               Presence::kArrived;
      });
      return missing.empty() ? absl::OkStatus() : TimeoutError(call, missing);
    });
    if (timeout.ok()) return absl::OkStatus();
    group_->Abort(timeout).IgnoreError();
    // The last rank may have arrived first, and be using this one's buffers.
    if (TakeAttendance(first_missing) == Attendance::kComplete) {
      return absl::OkStatus();
    }
  } else if (attendance == Attendance::kDeserted && !group_->aborted()) {
    // The group was whole after that rank left, so it did not leave because of
    // an abort, as others may have by now.
    return group_->Abort(
        CatchExceptions([&] { return AbsenceError(call, first_missing); }));
  }
  return group_->status();
}

Endpoint::Attendance Endpoint::TakeAttendance(int& first_missing) const {
  Attendance attendance = Attendance::kComplete;
  for (int rank = first_missing; rank < group_->size(); ++rank) {
    const Presence presence =
        rank == rank_ && arrived_
            ? Presence::kArrived
            : group_->rendezvous().PresenceOf(rank, number_);
    if (presence == Presence::kShutOut) return Attendance::kAborted;
    if (presence == Presence::kExpected) {
      if (HasDeserted(rank)) {
        first_missing = rank;
        return Attendance::kDeserted;
      }
      attendance = Attendance::kOpen;
    } else if (attendance == Attendance::kComplete) {
      first_missing = rank + 1;
    }
  }
  return attendance;
}

bool Endpoint::HasDeserted(int rank) const {
  // In this order, since a rank may arrive, finish and leave at any moment.
  return group_->roster().HasLeft(rank, round_) &&
         group_->rendezvous().PresenceOf(rank, number_) != Presence::kArrived;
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
    return CheckAgreement(group_->roster(), [&](int rank) {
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
// the other half of a SendReceive, or null.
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
      return in_time ? AbsenceError(*hopeless, hopeless->peer)
                     : TimeoutError(call, group_->roster().Label(call.peer));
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
         (group_->roster().HasLeft(call->peer, round_) ||
          group_->rendezvous().PresenceOf(call->peer, number_ + 1) ==
              Presence::kArrived) &&
         IsUnmatched(*call);
}

absl::Status Endpoint::AbsenceError(const Call& call, int peer) const {
  const Roster& roster = group_->roster();
  // Not HasLeft, which a peer in another collective has too after an abort.
  if (group_->rendezvous().PresenceOf(peer, number_ + 1) !=
      Presence::kArrived) {
    return DesertionError(roster, rank_, call, peer);
  }
  return CheckSameCall(roster, rank_, call, peer,
                       group_->rendezvous().SignatureOf(peer, number_ + 1));
}

absl::Status Endpoint::TimeoutError(const Call& call,
                                    const std::string& missing) const {
  return absl::DeadlineExceededError(absl::StrCat(
      call.ToString(), " timed out after ", absl::FormatDuration(timeout_),
      " waiting for ", missing, "; ", group_->roster().LastCalls(round_),
      "; find what holds that rank up, or raise the timeout"));
}

}  // namespace pardev::internal
