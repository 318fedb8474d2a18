// Coordinator's rounds, their failures, and the messages that arrive.

#include "collectives/distributed/coordinator.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/agreement.h"
#include "collectives/distributed/message.h"
#include "collectives/local_group.h"
#include "collectives/rendezvous.h"
#include "device_thread/first_error.h"
#include "device_thread/fork_guard.h"

namespace pardev::internal::distributed {

Coordinator::Coordinator(std::shared_ptr<Transport> transport,
                         Membership membership)
    : transport_(std::move(transport)),
      membership_(std::move(membership)),
      direct_polls_(membership_.may_spin() &&
                            transport_->kind() == BackendKind::kSharedMemory
                        ? kFirstPolls
                        : 0),
      agreement_(membership_, *transport_),
      matcher_(membership_, *transport_) {}

Coordinator::~Coordinator() {
  if (fork_guard_.forked()) {
    Abandon(std::move(transport_));
    return;
  }
  const Lock lock = transport_->Acquire();
  transport_->Close();
}

void Coordinator::Begin(uint64_t round, absl::string_view name,
                        absl::Duration timeout) {
  const Lock lock = transport_->Acquire();
  follows_a_failure_ = round_ == 0 || !committed_ || round != round_ + 1;
  round_ = round;
  name_.assign(name.data(), name.size());
  timeout_ = timeout;
  votes_ = 0;
  committed_ = false;
  group_.reset();
  failures_.erase(failures_.begin(), failures_.lower_bound(round));
  agreement_.ForgetRoundsBefore(round);
  matcher_.SetRound(round);
}

absl::Duration Coordinator::timeout() const {
  const Lock lock = transport_->Acquire();
  return timeout_;
}

void Coordinator::set_timeout(absl::Duration timeout) {
  const Lock lock = transport_->Acquire();
  timeout_ = timeout;
}

void Coordinator::set_liveness_check(std::function<absl::Status()> check) {
  const Lock lock = transport_->Acquire();
  liveness_check_ = std::move(check);
}

void Coordinator::Bind(const std::shared_ptr<LocalGroup>& group,
                       uint64_t calls) {
  const Lock lock = transport_->Acquire();
  group_ = group;
  calls_before_ = calls - votes_;
  if (const Failure* failure = CurrentFailure()) {
    group->AbortLocally(failure->cause).IgnoreError();
  } else if (group->aborted()) {
    Record(round_, group->status()).IgnoreError();
  }
}

void Coordinator::OnAbort(const LocalGroup& group, const absl::Status& cause) {
  const Lock lock = transport_->Acquire();
  if (group_.lock().get() == &group) Record(round_, cause).IgnoreError();
}

void Coordinator::Fail(uint64_t round, const absl::Status& cause) {
  const Lock lock = transport_->Acquire();
  Record(round, cause).IgnoreError();
}

void Coordinator::Poll() {
  const Lock lock = transport_->Acquire();
  if (!transport_->CheckOpen().ok()) return;
  while (HandleMessage()) {
  }
  ReviewTransfers();
  NoticeLocalAbort();
  const absl::Status status = CheckNoPeerExited();
  if (!status.ok()) Record(round_, status).IgnoreError();
}

// A related group's failure aborts the round's without a call of OnAbort.
void Coordinator::NoticeLocalAbort() {
  if (CurrentFailure() != nullptr) return;
  const std::shared_ptr<LocalGroup> group = group_.lock();
  if (group != nullptr && group->aborted())
    Record(round_, group->status()).IgnoreError();
}

// So that a slow rank of this process does not delay that decision.
absl::Status Coordinator::CheckNoPeerExited() {
  const Message* vote = agreement_.FindEarly(round_, votes_ + 1);
  const std::shared_ptr<LocalGroup> group = group_.lock();
  if (vote == nullptr || group == nullptr || CurrentFailure() != nullptr ||
      vote->text() != name_) {
    return absl::OkStatus();
  }
  const uint64_t next = calls_before_ + votes_ + 1;
  const int theirs = membership_.FirstRankOf(vote->header.source);
  for (int rank = 0; rank < group->size(); ++rank) {
    const int own = membership_.first_rank() + rank;
    if (vote->has_signature()) {
      // In this order, since it may have left because of an abort.
      if (group->rank_table().HasLeft(rank, round_) && !group->aborted()) {
        return PeerExitedError(membership_.rank_table(), theirs,
                               vote->signature(), own);
      }
    } else if (group->rendezvous().StateOf(rank, next) ==
               Rendezvous::SlotState::kArrived) {
      return PeerExitedError(membership_.rank_table(), own,
                             group->rendezvous().SignatureOf(rank, next),
                             theirs);
    }
  }
  return absl::OkStatus();
}

absl::Status Coordinator::StatusOf(uint64_t round) {
  const Lock lock = transport_->Acquire();
  // Here, since the round may be running code that has made no call yet.
  if (const absl::Status death = CheckNoDeath(round, kNoLimit); !death.ok())
    Record(round, death).IgnoreError();
  const auto failure = failures_.find(round);
  return failure == failures_.end() ? absl::OkStatus() : failure->second.cause;
}

const Coordinator::Failure* Coordinator::CurrentFailure() const {
  const auto failure = failures_.find(round_);
  return failure == failures_.end() ? nullptr : &failure->second;
}

// Passes on whatever is news, and returns the round's cause.
absl::Status Coordinator::Record(uint64_t round, const absl::Status& cause,
                                 uint64_t limit, bool peer_suspected) {
  if (round < round_ || (round == round_ && committed_)) return cause;
  limit = std::min(limit, round == round_ ? votes_ + 1 : 1);
  Failure& failure = failures_[round];
  const bool outranks = Outranks(cause, failure.cause);
  const bool raises_suspicion = peer_suspected && !failure.peer_suspected;
  if (!outranks && !raises_suspicion && limit >= failure.limit) {
    return failure.cause;
  }
  if (outranks) failure.cause = cause;
  failure.limit = std::min(failure.limit, limit);
  failure.peer_suspected |= peer_suspected;

  // A call that this process's own exit cuts short says nothing of the others.
  if (transport_->CheckOpen().ok()) {
    if (peer_suspected) transport_->OnSuspicion(round);
    // A silent process's neighbours must know, since only they miss its
    // goodbye.
    const MessagePtr notice =
        transport_->Compose({.round = round,
                             .number = failure.limit,
                             .value = failure.cause.raw_code(),
                             .type = MessageType::kNotice,
                             .peer_suspected = failure.peer_suspected});
    notice->SetText(failure.cause.message());
    transport_->SendToNeighbours(*notice);
  }
  if (const auto group = group_.lock(); group != nullptr && round == round_) {
    group->AbortLocally(failure.cause).IgnoreError();
  }
  return failure.cause;
}

void Coordinator::WantNewChannel() {
  transport_->OnDataAbandoned();
  generation_ = std::max(generation_, generation_used_ + 1);
}

// Leaves a call that the other processes may yet enter, or are in.
absl::Status Coordinator::GiveUp(const absl::Status& cause) {
  WantNewChannel();
  return Record(round_, cause, votes_, /*peer_suspected=*/true);
}

// False if there was none.
bool Coordinator::HandleMessage() {
  MessagePtr message = transport_->Receive();
  if (message == nullptr) return false;

  const Message::Header header = message->header;
  if (header.type == MessageType::kVote) {
    if (header.round >= round_) agreement_.Accept(std::move(message));
  } else if (header.type == MessageType::kNotice) {
    const auto code = static_cast<absl::StatusCode>(header.value);
    Record(header.round, {code, message->text()}, header.number,
           header.peer_suspected)
        .IgnoreError();
  } else if (header.type == MessageType::kQuestion) {
    Answer(header);
  } else if (header.type == MessageType::kAnswer) {
    if (straggler_probe_) straggler_probe_->Accept(*message);
    if (transfer_probe_) transfer_probe_->Accept(*message);
  } else {
    const absl::Status status =
        matcher_.Accept(std::move(message), CurrentFailure() != nullptr);
    if (!status.ok()) Record(round_, status).IgnoreError();
  }
  return true;
}

void Coordinator::Answer(const Message::Header& question) {
  MessagePtr answer = transport_->Compose({.round = question.round,
                                           .number = question.number,
                                           .type = MessageType::kAnswer});
  if (std::pair(question.round, question.number) > std::pair(round_, votes_)) {
    const auto group = question.round == round_ ? group_.lock() : nullptr;
    std::string late = membership_.rank_table().Labels([&](int global_rank) {
      const int rank = global_rank - membership_.first_rank();
      if (rank < 0 || rank >= membership_.local_ranks()) return false;
      return group == nullptr ||
             (!group->rank_table().HasLeft(rank, round_) &&
              group->rendezvous().StateOf(rank, calls_before_ + votes_ + 1) !=
                  Rendezvous::SlotState::kArrived);
    });
    if (!late.empty() && group != nullptr) {
      absl::StrAppend(&late, " [", group->rank_table().LastCalls(round_), "]");
    }
    answer->SetText(late);
  }
  transport_->Send(question.source, std::move(answer));
}

// Whether any has got further.
bool Coordinator::ReviewTransfers() {
  const uint64_t steps = matcher_.steps();
  absl::Status status =
      matcher_.is_moving() ? matcher_.Advance() : absl::OkStatus();
  if (matcher_.has_offers() && CurrentFailure() == nullptr) {
    if (const std::shared_ptr<LocalGroup> group = group_.lock()) {
      status.Update(matcher_.CheckOffers(*group, calls_before_));
    }
  }
  if (!status.ok()) Record(round_, status).IgnoreError();
  return matcher_.steps() != steps;
}

}  // namespace pardev::internal::distributed
