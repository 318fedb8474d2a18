// Coordinator's waits, votes and data.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/roster_member.h"
#include "device_thread/interruptible_wait.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

size_t NoInlinePayload(std::byte* /*room*/) { return 0; }

}  // namespace

absl::Status Coordinator::CheckOpen() {
  const absl::Status status = transport_->CheckOpen();
  return status.ok() ? status : Record(round_, status);
}

absl::Status Coordinator::CheckNoDeath(uint64_t round, uint64_t number) const {
  const std::optional<int> dead = transport_->FindDeath(round, number);
  if (dead) return membership_.DeathError(*dead);
  return liveness_check_ ? liveness_check_() : absl::OkStatus();
}

absl::Status Coordinator::AbsenceError(int process) const {
  if (transport_->StateOf(process) == PeerState::kDead)
    return membership_.DeathError(process);
  // It may have closed because of another's death.
  const absl::Status death = CheckNoDeath(kNoLimit, kNoLimit);
  return death.ok() ? membership_.DepartureError(process) : death;
}

// Before this process commits itself: says whether the round can go on.
absl::Status Coordinator::CatchUp() {
  PARDEV_RETURN_IF_ERROR(CheckOpen());
  // This clock is cheap, and ticks far more often than kGrace. Within one tick
  // nobody can have given this process up.
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  if (now.tv_nsec != caught_up_.tv_nsec || now.tv_sec != caught_up_.tv_sec) {
    while (HandleMessage()) {
    }
    caught_up_ = now;
  }
  const Failure* failure = CurrentFailure();
  return failure == nullptr ? absl::OkStatus() : failure->cause;
}

// Polls until `done()`, or until `check`, given the time waited, is an error.
absl::Status Coordinator::Await(
    Lock& lock, bool may_spin, absl::FunctionRef<bool()> done,
    absl::FunctionRef<absl::Status(absl::Duration)> check) {
  std::optional<Waiter> waiter;
  absl::Duration watched_at;
  for (int64_t polls = may_spin ? 0 : kFirstPolls; !done();) {
    if (HandleMessage() || ReviewTransfers() || ++polls <= kFirstPolls)
      continue;
    if (!waiter) {
      waiter = {
          Poller(may_spin ? Poller::Spin::kOnOwnCpu : Poller::Spin::kNever)};
    }
    if (!transport_->status().ok()) return GiveUp(transport_->status());
    NoticeLocalAbort();
    PARDEV_RETURN_IF_ERROR(check(waiter->poller.elapsed()));
    transport_->Pause(lock, *waiter);
    if (waiter->poller.elapsed() > watched_at + kWaitSlice) {
      watched_at = waiter->poller.elapsed();
      lock.unlock();
      const absl::Status status = WaitWatcher::Ask();
      lock.lock();
      if (!status.ok()) Record(round_, status).IgnoreError();
    }
    PARDEV_RETURN_IF_ERROR(CheckOpen());
  }
  return absl::OkStatus();
}

// The same, for a `check` that enforces the timeout.
absl::Status Coordinator::AwaitWithDeadline(
    Lock& lock, absl::FunctionRef<bool()> done,
    absl::FunctionRef<absl::Status(absl::Duration)> check) {
  // Only holders of the lock write these.
  const auto add = [](auto& counter, int amount) {
    counter.store(counter.load() + amount, std::memory_order_relaxed);
  };
  add(waiters_, 1);
  const absl::Cleanup leave = [&] {
    add(waiters_, -1);
    add(waits_, 1);
  };
  return Await(lock, membership_.may_spin(), done, check);
}

// A wait within the call last voted for.
absl::Status Coordinator::AwaitCall(Lock& lock, absl::FunctionRef<bool()> done,
                                    bool may_give_up) {
  std::optional<absl::Duration> failed_at;
  absl::Duration asked_at;
  const absl::Cleanup end_probe = [&] { straggler_probe_.reset(); };
  return AwaitWithDeadline(lock, done, [&](absl::Duration elapsed) {
    if (absl::Status death = CheckNoDeath(round_, votes_); !death.ok())
      return GiveUp(death);
    const Failure* const failure = CurrentFailure();
    if (failure != nullptr && failure->limit <= votes_) return failure->cause;
    if (!may_give_up) return absl::OkStatus();
    if (failure != nullptr) {
      if (!failed_at) failed_at = elapsed;
      if (elapsed - *failed_at > kGrace) return GiveUp(failure->cause);
    } else if (straggler_probe_) {
      if (straggler_probe_->all_answered()) {
        Record(round_, TimeoutError()).IgnoreError();
      } else if (elapsed - asked_at >
                 std::clamp(timeout_ / 4, kGrace, absl::Seconds(5))) {
        return GiveUp(TimeoutError());
      }
    } else if (elapsed > timeout_) {
      straggler_probe_.emplace(membership_, *transport_, round_, votes_);
      asked_at = elapsed;
    }
    return absl::OkStatus();
  });
}

absl::Status Coordinator::TimeoutError() const {
  const Message& vote = agreement_.own();
  const absl::string_view step =
      vote.text() == name_ ? "the execution" : vote.text();
  return absl::DeadlineExceededError(
      absl::StrCat(vote.has_signature() ? vote.signature().ToString() : step,
                   " timed out after ", absl::FormatDuration(timeout_),
                   " waiting for ", straggler_probe_->Result(), RejoinHint()));
}

absl::Status Coordinator::Vote(
    Lock& lock, absl::string_view name, const Signature* call,
    absl::FunctionRef<size_t(std::byte*)> write_payload) {
  PARDEV_RETURN_IF_ERROR(CatchUp());
  Message& vote = agreement_.own();
  vote.Reset({.round = round_, .number = ++votes_, .value = generation_});
  if (call != nullptr) vote.SetSignature(*call);
  if (!name.empty()) vote.SetText(name, kNameBytes);
  vote.SetInlinePayloadSize(write_payload(vote.inline_payload()));
  agreement_.Cast();
  bool decided = agreement_.Count();
  for (int polls = direct_polls_; !decided && polls > 0; --polls)
    decided = agreement_.Count();
  if (decided) {
    waits_.store(waits_.load() + 1, std::memory_order_relaxed);
  } else {
    PARDEV_RETURN_IF_ERROR(AwaitCall(lock, [&] { return agreement_.Count(); }));
  }

  if (const absl::Status& objection = agreement_.objection(); !objection.ok()) {
    // A process that has left after a failure is not the cause.
    const Failure* failure = CurrentFailure();
    return Record(round_, failure != nullptr ? failure->cause : objection,
                  votes_);
  }
  generation_ = agreement_.own().header.value;
  transport_->OnAgreement(round_, votes_);
  return absl::OkStatus();
}

absl::Status Coordinator::Agree(
    const Signature& call,
    absl::FunctionRef<size_t(std::byte*)> write_payload) {
  return RenewChannelOnException([&] {
    Lock lock = transport_->Acquire();
    return Vote(lock, name_, &call, write_payload);
  });
}

absl::Status Coordinator::Barrier(absl::string_view name) {
  return RenewChannelOnException([&] {
    Lock lock = transport_->Acquire();
    return Vote(lock, name, nullptr, NoInlinePayload);
  });
}

absl::Status Coordinator::Commit() {
  Lock lock = transport_->Acquire();
  PARDEV_RETURN_IF_ERROR(Vote(lock, name_, nullptr, NoInlinePayload));
  committed_ = true;
  return absl::OkStatus();
}

absl::Status Coordinator::MoveData(
    absl::FunctionRef<absl::Status(AwaitData await)> move, bool may_give_up) {
  return RenewChannelOnException([&] {
    Lock lock = transport_->Acquire();
    PARDEV_RETURN_IF_ERROR(CheckOpen());
    generation_used_ = generation_;
    const absl::Status status = move([&](absl::FunctionRef<bool()> done) {
      return AwaitCall(lock, done, may_give_up);
    });
    return status.ok() ? status : GiveUp(status);
  });
}

absl::Status Coordinator::GiveUpOnFailure(const absl::Status& status) {
  const Lock lock = transport_->Acquire();
  NoticeLocalAbort();
  const absl::Status cause = status.ok() ? CatchUp() : status;
  return cause.ok() ? cause : GiveUp(cause);
}

}  // namespace pardev::internal::distributed
