// Coordinator's blocking calls: votes, data and transfers.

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
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

// How long a transfer waits before it looks for a cycle.
constexpr absl::Duration kProbeDelay = absl::Milliseconds(20);

// So many polls of a wait need no pause, nor a look at the clock.
constexpr int kFirstPolls = 48;

size_t NoInlinePayload(std::byte* /*room*/) { return 0; }

}  // namespace

absl::Status Coordinator::CheckOpen() {
  const absl::Status status = transport_->CheckOpen();
  return status.ok() ? status : Record(round_, status);
}

// The other processes hear of a death from these neighbours.
absl::Status Coordinator::CheckNoDeath() const {
  for (const int distance : transport_->distances()) {
    const int process = transport_->Behind(distance);
    if (transport_->StateOf(process) == PeerState::kDead)
      return membership_.DeathError(process);
  }
  return absl::OkStatus();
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
  Poller poller(membership_.may_spin() ? Poller::Spin::kOnOwnCpu
                                       : Poller::Spin::kNever);
  for (int64_t polls = 0; !done();) {
    if (HandleMessage() || ++polls <= kFirstPolls) continue;
    if (!transport_->status().ok()) return GiveUp(transport_->status());
    if (absl::Status death = CheckNoDeath(); !death.ok()) return GiveUp(death);
    PARDEV_RETURN_IF_ERROR(check(poller.elapsed()));
    lock.unlock();
    poller.Pause();
    lock.lock();
    PARDEV_RETURN_IF_ERROR(CheckOpen());
  }
  return absl::OkStatus();
}

// A wait within the call last voted for.
absl::Status Coordinator::AwaitCall(Lock& lock,
                                    absl::FunctionRef<bool()> done) {
  std::optional<absl::Duration> failed_at;
  absl::Duration asked_at;
  const absl::Cleanup end_probe = [&] { straggler_probe_.reset(); };
  return Await(lock, done, [&](absl::Duration elapsed) {
    if (const Failure* failure = CurrentFailure()) {
      if (failure->limit <= votes_) return failure->cause;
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
  return absl::DeadlineExceededError(absl::StrCat(
      vote.has_signature() ? vote.signature().ToString() : "the execution",
      " timed out after ", absl::FormatDuration(timeout_), " waiting for ",
      straggler_probe_->Result()));
}

absl::Status Coordinator::Vote(
    Lock& lock, absl::string_view name, const Signature* call,
    absl::FunctionRef<size_t(std::byte*)> write_payload) {
  PARDEV_RETURN_IF_ERROR(CatchUp());
  MessagePtr vote = transport_->Compose(
      {.round = round_, .number = ++votes_, .value = generation_});
  if (call != nullptr) vote->SetSignature(*call);
  vote->SetText(name, kNameBytes);
  vote->SetInlinePayloadSize(write_payload(vote->inline_payload()));
  agreement_.Cast(std::move(vote));

  absl::Status objection;
  PARDEV_RETURN_IF_ERROR(AwaitCall(lock, [&] {
    const absl::StatusOr<bool> agreed = agreement_.Count();
    objection = agreed.status();
    return agreed.value_or(true);
  }));
  if (!objection.ok()) {
    // A process that has left after a failure is not the cause.
    const Failure* failure = CurrentFailure();
    return Record(round_, failure != nullptr ? failure->cause : objection,
                  votes_);
  }
  generation_ = agreement_.own().header.value;
  transport_->OnAgreement(round_);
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
    absl::FunctionRef<absl::Status(AwaitData await)> move) {
  return RenewChannelOnException([&] {
    Lock lock = transport_->Acquire();
    PARDEV_RETURN_IF_ERROR(CheckOpen());
    generation_used_ = generation_;
    const absl::Status status = move(
        [&](absl::FunctionRef<bool()> done) { return AwaitCall(lock, done); });
    return status.ok() ? status : GiveUp(status);
  });
}

absl::Status Coordinator::Transfer(int rank, const Call* send,
                                   const Call* receive, Advance advance) {
  Lock lock = transport_->Acquire();
  PARDEV_RETURN_IF_ERROR(CatchUp());
  absl::StatusOr<Step> step = Step::kWaiting;
  const absl::Cleanup withdraw = [&] {
    matcher_.Withdraw(rank, /*failed=*/!step.ok() || *step != Step::kDone);
  };
  matcher_.Post(rank, send, receive, votes_);
  ReviewOffers();
  while (*step != Step::kDone) {
    PARDEV_RETURN_IF_ERROR(AwaitTransfer(lock, rank, [&] {
      step = advance(matcher_.SidesOf(rank));
      return !step.ok() || *step != Step::kWaiting;
    }));
    if (!step.ok()) return Record(round_, step.status());
  }
  return absl::OkStatus();
}

absl::Status Coordinator::AwaitTransfer(Lock& lock, int rank,
                                        absl::FunctionRef<bool()> moved) {
  const TransferSides& sides = matcher_.SidesOf(rank);
  std::optional<absl::Duration> failed_at;
  return Await(lock, moved, [&](absl::Duration elapsed) {
    const bool about_the_send =
        sides.receive.call == nullptr || sides.send.is_unmatched();
    const TransferSide& side = about_the_send ? sides.send : sides.receive;
    if (const Failure* failure = CurrentFailure()) {
      if (!side.matched) return failure->cause;
      if (!failed_at) failed_at = elapsed;
      if (elapsed - *failed_at <= kGrace) return absl::OkStatus();
      return Record(round_, failure->cause, kNoLimit, /*peer_suspected=*/true);
    }
    const int process = membership_.ProcessOf(side.call->peer);
    if (!side.matched && transport_->StateOf(process) == PeerState::kClosed) {
      return Record(round_, membership_.DepartureError(process));
    }
    if (!side.matched && elapsed > kProbeDelay) matcher_.Probe(rank);
    if (elapsed <= timeout_) return absl::OkStatus();
    return Record(round_,
                  absl::DeadlineExceededError(absl::StrCat(
                      side.call->ToString(), " timed out after ",
                      absl::FormatDuration(timeout_), " waiting for ",
                      membership_.rank_table().Label(side.call->peer),
                      "; find what holds that rank up, or raise the timeout")),
                  kNoLimit, /*peer_suspected=*/true);
  });
}

}  // namespace pardev::internal::distributed
