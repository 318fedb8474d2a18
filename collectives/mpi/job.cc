#include "collectives/mpi/job.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/agreement.h"
#include "collectives/call.h"
#include "collectives/group.h"
#include "collectives/mpi/message.h"
#include "collectives/rendezvous.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// How long a wait in a failed round goes on for a verdict, or for data.
constexpr absl::Duration kGrace = absl::Milliseconds(500);

// How long a transfer waits before it looks for a cycle.
constexpr absl::Duration kProbeDelay = absl::Milliseconds(20);

// So many polls of a wait need no pause, nor a look at the clock.
constexpr int kFirstPolls = 48;

absl::Duration TimeToAnswer(absl::Duration timeout) {
  return std::clamp(timeout / 4, kGrace, absl::Seconds(5));
}

size_t EncloseNothing(std::byte* /*room*/) { return 0; }

}  // namespace

Job::Job(Session& session, std::shared_ptr<Wire> wire,
         absl::Span<const ProcessRecord> processes,
         absl::Span<const RankRecord> ranks)
    : session_(session),
      wire_(std::move(wire)),
      census_(wire_->index(), processes, ranks),
      ballot_(census_, *wire_),
      matcher_(census_, *wire_) {}

Job::~Job() {
  if (session_.forked()) return;
  const Lock lock = session_.Acquire();
  if (channel_ != nullptr && !channel_->ready) Abandon(std::move(channel_));
  if (session_.ended()) return;
  // Data of a failed call could reach the next communicator in its place.
  if (channel_ != nullptr && !has_failed_) {
    library().comm_free(&channel_->communicator);
  }
  wire_->Close();
  session_.ReleaseClosedWires();
}

void Job::Begin(uint64_t round, absl::string_view name,
                absl::Duration timeout) {
  const Lock lock = session_.Acquire();
  follows_a_failure_ = round_ == 0 || !concluded_ || round != round_ + 1;
  round_ = round;
  name_.assign(name.data(), name.size());
  timeout_ = timeout;
  votes_ = 0;
  concluded_ = false;
  group_.reset();
  failures_.erase(failures_.begin(), failures_.lower_bound(round));
  ballot_.ForgetRoundsBefore(round);
  matcher_.BeginRound(round);
}

void Job::Serve(const std::shared_ptr<Group>& group, uint64_t calls) {
  const Lock lock = session_.Acquire();
  group_ = group;
  calls_before_ = calls - votes_;
  if (const Failure* failure = CurrentFailure()) {
    group->AbortLocally(failure->cause).IgnoreError();
  } else if (group->aborted()) {
    Record(round_, group->status()).IgnoreError();
  }
}

void Job::OnAbort(const Group& group, const absl::Status& cause) {
  const Lock lock = session_.Acquire();
  if (group_.lock().get() == &group) Record(round_, cause).IgnoreError();
}

void Job::Fail(uint64_t round, const absl::Status& cause) {
  const Lock lock = session_.Acquire();
  Record(round, cause).IgnoreError();
}

void Job::Poll() {
  const Lock lock = session_.Acquire();
  if (session_.ended()) return;
  while (HandleMessage()) {
  }
  const absl::Status status = CheckNoDesertion();
  if (!status.ok()) Record(round_, status).IgnoreError();
}

// So that a slow rank of this process does not delay that verdict.
absl::Status Job::CheckNoDesertion() {
  const Message* vote = ballot_.FindEarly(round_, votes_ + 1);
  const std::shared_ptr<Group> group = group_.lock();
  if (vote == nullptr || group == nullptr || CurrentFailure() != nullptr ||
      vote->text() != name_) {
    return absl::OkStatus();
  }
  const uint64_t next = calls_before_ + votes_ + 1;
  const int theirs = census_.FirstRankOf(vote->header.source);
  for (int rank = 0; rank < group->size(); ++rank) {
    const int own = census_.first_rank() + rank;
    if (vote->has_signature()) {
      // In this order, since it may have left because of an abort.
      if (group->roster().HasLeft(rank, round_) && !group->aborted()) {
        return DesertionError(census_.roster(), theirs, vote->signature(), own);
      }
    } else if (group->rendezvous().PresenceOf(rank, next) ==
               Rendezvous::Presence::kArrived) {
      return DesertionError(census_.roster(), own,
                            group->rendezvous().SignatureOf(rank, next),
                            theirs);
    }
  }
  return absl::OkStatus();
}

absl::Status Job::StatusOf(uint64_t round) {
  const Lock lock = session_.Acquire();
  const auto failure = failures_.find(round);
  return failure == failures_.end() ? absl::OkStatus() : failure->second.cause;
}

const Job::Failure* Job::CurrentFailure() const {
  const auto failure = failures_.find(round_);
  return failure == failures_.end() ? nullptr : &failure->second;
}

// Passes on whatever is news, and returns the round's cause.
absl::Status Job::Record(uint64_t round, const absl::Status& cause,
                         uint64_t limit, bool in_doubt) {
  if (round < round_ || (round == round_ && concluded_)) return cause;
  limit = std::min(limit, round == round_ ? votes_ + 1 : 1);
  Failure& failure = failures_[round];
  const bool outranks = Outranks(cause, failure.cause);
  const bool raises_doubt = in_doubt && !failure.in_doubt;
  if (!outranks && !raises_doubt && limit >= failure.limit) {
    return failure.cause;
  }
  if (outranks) failure.cause = cause;
  failure.limit = std::min(failure.limit, limit);
  failure.in_doubt |= in_doubt;
  has_failed_ = true;
  wire_->Taint();

  // A call that this process's own exit cuts short says nothing of the others.
  if (!session_.ended()) {
    if (in_doubt) wire_->Doubt(round);
    // A silent process's neighbours must know, since only they miss its
    // goodbye.
    const MessagePtr notice = wire_->Compose({.round = round,
                                              .number = failure.limit,
                                              .value = failure.cause.raw_code(),
                                              .type = MessageType::kNotice,
                                              .in_doubt = failure.in_doubt});
    notice->SetText(failure.cause.message());
    wire_->SendToNeighbours(*notice);
  }
  if (const auto group = group_.lock(); group != nullptr && round == round_) {
    group->AbortLocally(failure.cause).IgnoreError();
  }
  return failure.cause;
}

void Job::WantNewChannel() {
  channels_wanted_ = std::max(channels_wanted_, channels_made_ + 1);
}

// Leaves a call that the other processes may yet enter, or are in.
absl::Status Job::GiveUp(const absl::Status& cause) {
  WantNewChannel();
  return Record(round_, cause, votes_, /*in_doubt=*/true);
}

// False if there was none.
bool Job::HandleMessage() {
  MessagePtr message = wire_->Receive();
  if (message == nullptr) {
    ReviewOffers();
    return false;
  }
  const Message::Header header = message->header;
  if (header.type == MessageType::kVote) {
    if (header.round >= round_) ballot_.Accept(std::move(message));
  } else if (header.type == MessageType::kOffer) {
    if (header.round >= round_) matcher_.Accept(std::move(message));
    ReviewOffers();
  } else if (header.type == MessageType::kNotice) {
    const auto code = static_cast<absl::StatusCode>(header.value);
    Record(header.round, {code, message->text()}, header.number,
           header.in_doubt)
        .IgnoreError();
  } else if (header.type == MessageType::kQuestion) {
    Answer(header);
  } else if (header.type == MessageType::kAnswer) {
    if (roll_call_) roll_call_->Accept(*message);
  } else if (CurrentFailure() == nullptr) {
    const absl::Status status = matcher_.Follow(*message);
    if (!status.ok()) Record(round_, status).IgnoreError();
  }
  return true;
}

void Job::Answer(const Message::Header& question) {
  const MessagePtr answer = wire_->Compose({.round = question.round,
                                            .number = question.number,
                                            .type = MessageType::kAnswer});
  if (std::pair(question.round, question.number) > std::pair(round_, votes_)) {
    const auto group = question.round == round_ ? group_.lock() : nullptr;
    std::string late = census_.roster().Labels([&](int global_rank) {
      const int rank = global_rank - census_.first_rank();
      if (rank < 0 || rank >= census_.local_ranks()) return false;
      return group == nullptr || (!group->roster().HasLeft(rank, round_) &&
                                  group->rendezvous().PresenceOf(
                                      rank, calls_before_ + votes_ + 1) !=
                                      Rendezvous::Presence::kArrived);
    });
    if (!late.empty() && group != nullptr) {
      absl::StrAppend(&late, " [", group->roster().LastCalls(round_), "]");
    }
    answer->SetText(late);
  }
  wire_->Send(question.source, *answer);
}

void Job::ReviewOffers() {
  if (!matcher_.has_offers() || CurrentFailure() != nullptr) return;
  const std::shared_ptr<Group> group = group_.lock();
  if (group == nullptr) return;
  const absl::Status status = matcher_.Review(*group, calls_before_);
  if (!status.ok()) Record(round_, status).IgnoreError();
}

// Before this process commits itself: says whether the round can go on.
absl::Status Job::CatchUp() {
  if (session_.ended()) return Record(round_, Session::EndedError());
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
absl::Status Job::Await(Lock& lock, absl::FunctionRef<bool()> done,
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
  Poller poller(census_.may_spin() ? Poller::Spin::kOnOwnCpu
                                   : Poller::Spin::kNever);
  for (int64_t polls = 0; !done();) {
    if (HandleMessage() || ++polls <= kFirstPolls) continue;
    if (!wire_->status().ok()) return GiveUp(wire_->status());
    PARDEV_RETURN_IF_ERROR(check(poller.elapsed()));
    lock.unlock();
    poller.Pause();
    lock.lock();
    if (session_.ended()) return Record(round_, Session::EndedError());
  }
  return absl::OkStatus();
}

// A wait within the call last voted for.
absl::Status Job::AwaitCall(Lock& lock, absl::FunctionRef<bool()> done) {
  std::optional<absl::Duration> failed_at;
  absl::Duration asked_at;
  const absl::Cleanup end_roll_call = [&] { roll_call_.reset(); };
  return Await(lock, done, [&](absl::Duration elapsed) {
    if (const Failure* failure = CurrentFailure()) {
      if (failure->limit <= votes_) return failure->cause;
      if (!failed_at) failed_at = elapsed;
      if (elapsed - *failed_at > kGrace) return GiveUp(failure->cause);
    } else if (roll_call_) {
      if (roll_call_->all_answered()) {
        Record(round_, TimeoutError()).IgnoreError();
      } else if (elapsed - asked_at > TimeToAnswer(timeout_)) {
        return GiveUp(TimeoutError());
      }
    } else if (elapsed > timeout_) {
      roll_call_.emplace(census_, *wire_, round_, votes_);
      asked_at = elapsed;
    }
    return absl::OkStatus();
  });
}

absl::Status Job::TimeoutError() const {
  const Message& vote = ballot_.own();
  return absl::DeadlineExceededError(absl::StrCat(
      vote.has_signature() ? vote.signature().ToString() : "the execution",
      " timed out after ", absl::FormatDuration(timeout_), " waiting for ",
      roll_call_->Result()));
}

absl::Status Job::Vote(Lock& lock, absl::string_view name,
                       const Signature* call,
                       absl::FunctionRef<size_t(std::byte*)> enclose) {
  PARDEV_RETURN_IF_ERROR(CatchUp());
  MessagePtr vote = wire_->Compose(
      {.round = round_, .number = ++votes_, .value = channels_wanted_});
  if (call != nullptr) vote->SetSignature(*call);
  vote->SetText(name, kNameBytes);
  vote->SetEnclosureSize(enclose(vote->enclosure()));
  ballot_.Cast(std::move(vote));

  absl::Status objection;
  PARDEV_RETURN_IF_ERROR(AwaitCall(lock, [&] {
    const absl::StatusOr<bool> agreed = ballot_.Count();
    objection = agreed.status();
    return agreed.value_or(true);
  }));
  if (!objection.ok()) {
    // A process that has left after a failure is not the cause.
    const Failure* failure = CurrentFailure();
    return Record(round_, failure != nullptr ? failure->cause : objection,
                  votes_);
  }
  channels_wanted_ = ballot_.own().header.value;
  wire_->Trust(round_);
  return absl::OkStatus();
}

absl::Status Job::Agree(const Signature& call,
                        absl::FunctionRef<size_t(std::byte*)> enclose) {
  return InStep([&] {
    Lock lock = session_.Acquire();
    return Vote(lock, name_, &call, enclose);
  });
}

absl::Status Job::Meet(absl::string_view name) {
  return InStep([&] {
    Lock lock = session_.Acquire();
    return Vote(lock, name, nullptr, EncloseNothing);
  });
}

absl::Status Job::Conclude() {
  Lock lock = session_.Acquire();
  PARDEV_RETURN_IF_ERROR(Vote(lock, name_, nullptr, EncloseNothing));
  concluded_ = true;
  return absl::OkStatus();
}

absl::Status Job::AwaitRequests(Lock& lock, absl::Span<Handle> requests) {
  absl::Status error;
  absl::Status status = AwaitCall(lock, [&] {
    for (; !requests.empty(); requests.remove_prefix(1)) {
      const absl::StatusOr<bool> completed = library().Test(requests.front());
      error = completed.status();
      if (!completed.value_or(false)) return !error.ok();
    }
    return true;
  });
  if (status.ok() && error.ok()) return status;
  return GiveUp(status.ok() ? error : status);
}

// Every process makes the same number of channels in the end, so the copies
// pair up however often some have stopped waiting for one.
absl::Status Job::RenewChannel(Lock& lock) {
  while (channels_made_ < channels_wanted_ || !channel_->ready) {
    if (channel_ == nullptr || channel_->ready) {
      channel_ = std::make_unique<Channel>();
      ++channels_made_;
      const absl::Status status = library().Check(
          library().comm_idup(wire_->communicator(), &channel_->communicator,
                              &channel_->request),
          "making a communicator");
      if (!status.ok()) return GiveUp(status);
    }
    PARDEV_RETURN_IF_ERROR(AwaitRequests(lock, {&channel_->request, 1}));
    channel_->ready = true;
  }
  return absl::OkStatus();
}

absl::Status Job::Perform(int requests,
                          absl::FunctionRef<int(Handle, Handle*)> start) {
  return InStep([&] {
    Lock lock = session_.Acquire();
    if (session_.ended()) return Record(round_, Session::EndedError());
    PARDEV_RETURN_IF_ERROR(RenewChannel(lock));
    Handle handles[kMaxRequests] = {};
    const absl::Status started =
        library().Check(start(channel_->communicator, handles), "moving data");
    if (!started.ok()) return GiveUp(started);
    return AwaitRequests(lock, {handles, static_cast<size_t>(requests)});
  });
}

absl::Status Job::Transfer(int rank, const Call* send, const Call* receive,
                           Advance advance) {
  Lock lock = session_.Acquire();
  PARDEV_RETURN_IF_ERROR(CatchUp());
  absl::StatusOr<Step> step = Step::kWaiting;
  const absl::Cleanup withdraw = [&] {
    matcher_.Withdraw(rank, /*failed=*/!step.ok() || *step != Step::kDone);
  };
  matcher_.Post(rank, send, receive, votes_);
  ReviewOffers();
  while (*step != Step::kDone) {
    PARDEV_RETURN_IF_ERROR(AwaitTransfer(lock, rank, [&] {
      step = advance(matcher_.HalvesOf(rank), wire_->communicator());
      return !step.ok() || *step != Step::kWaiting;
    }));
    if (!step.ok()) return Record(round_, step.status());
  }
  return absl::OkStatus();
}

absl::Status Job::AwaitTransfer(Lock& lock, int rank,
                                absl::FunctionRef<bool()> moved) {
  const Halves& halves = matcher_.HalvesOf(rank);
  std::optional<absl::Duration> failed_at;
  return Await(lock, moved, [&](absl::Duration elapsed) {
    const bool about_the_send =
        halves.receive.call == nullptr || halves.send.is_unmatched();
    const Half& half = about_the_send ? halves.send : halves.receive;
    if (const Failure* failure = CurrentFailure()) {
      if (!half.matched) return failure->cause;
      if (!failed_at) failed_at = elapsed;
      if (elapsed - *failed_at <= kGrace) return absl::OkStatus();
      return Record(round_, failure->cause, kNoLimit, /*in_doubt=*/true);
    }
    const int process = census_.ProcessOf(half.call->peer);
    if (!half.matched && wire_->HasLeft(process)) {
      return Record(round_, census_.DepartureError(process));
    }
    if (!half.matched && elapsed > kProbeDelay) matcher_.Probe(rank);
    if (elapsed <= timeout_) return absl::OkStatus();
    return Record(round_,
                  absl::DeadlineExceededError(absl::StrCat(
                      half.call->ToString(), " timed out after ",
                      absl::FormatDuration(timeout_), " waiting for ",
                      census_.roster().Label(half.call->peer),
                      "; find what holds that rank up, or raise the timeout")),
                  kNoLimit, /*in_doubt=*/true);
  });
}

}  // namespace pardev::internal::mpi
