#include "collectives/mpi/ballot.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "collectives/agreement.h"
#include "collectives/mpi/message.h"
#include "collectives/mpi/wire.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {

void Ballot::ForgetRoundsBefore(uint64_t round) {
  std::erase_if(waiting_, [round](const MessagePtr& vote) {
    return vote->header.round < round;
  });
}

const Message* Ballot::FindEarly(uint64_t round, uint64_t number) const {
  const auto found =
      std::ranges::find_if(waiting_, [&](const MessagePtr& vote) {
        return vote->header.round == round && vote->header.number == number;
      });
  return found == waiting_.end() ? nullptr : found->get();
}

void Ballot::Cast(MessagePtr vote) {
  vote->header.source = wire_.index();
  const size_t enclosed = vote->enclosure_size();
  vote->SetEnclosureSize(0);
  MessagePtr previous = std::exchange(own_, wire_.Copy(*vote));
  vote->SetEnclosureSize(enclosed);
  step_ = 0;
  BeginStep(std::move(vote));
  // Only now, while the votes travel.
  if (previous != nullptr) wire_.Recycle(std::move(previous));
  counted_.resize(wire_.distances().size());
  for (MessagePtr& old : counted_) {
    if (old != nullptr) wire_.Recycle(std::move(old));
  }
}

size_t Ballot::EndOfStep() const {
  return std::min(step_ + kRadix - 1, wire_.distances().size());
}

void Ballot::BeginStep(MessagePtr vote) {
  missing_ = EndOfStep() - step_;
  for (size_t i = step_ + 1; i < EndOfStep(); ++i) {
    wire_.Send(wire_.Ahead(wire_.distances()[i]), *vote);
  }
  wire_.Send(wire_.Ahead(wire_.distances()[step_]), std::move(vote));
}

MessagePtr Ballot::Take(int process) {
  const auto found =
      std::ranges::find_if(waiting_, [&](const MessagePtr& vote) {
        return vote->header.source == process &&
               vote->header.round == own_->header.round &&
               vote->header.number == own_->header.number;
      });
  if (found == waiting_.end()) return nullptr;
  MessagePtr vote = std::move(*found);
  waiting_.erase(found);
  return vote;
}

absl::StatusOr<bool> Ballot::Count() {
  while (missing_ != 0) {
    for (size_t i = step_; i < EndOfStep(); ++i) {
      if (counted_[i] != nullptr) continue;
      const int process = wire_.Behind(wire_.distances()[i]);
      counted_[i] = Take(process);
      if (counted_[i] == nullptr) {
        if (wire_.HasLeft(process)) return census_.DepartureError(process);
        continue;
      }
      if (!counted_[i]->SaysTheSameAs(*own_)) {
        PARDEV_RETURN_IF_ERROR(Compare(*counted_[i]));
      }
      own_->header.value =
          std::max(own_->header.value, counted_[i]->header.value);
      --missing_;
    }
    if (missing_ != 0) return false;
    step_ = EndOfStep();
    if (step_ < wire_.distances().size()) BeginStep(wire_.Copy(*own_));
  }
  return wire_.HasSentVotes();
}

absl::Status Ballot::Compare(const Message& vote) const {
  const bool own_is_first = wire_.index() < vote.header.source;
  const Message& a = own_is_first ? *own_ : vote;
  const Message& b = own_is_first ? vote : *own_;
  const int rank_a = census_.FirstRankOf(a.header.source);
  const int rank_b = census_.FirstRankOf(b.header.source);
  const Roster& roster = census_.roster();
  if (a.has_signature() && b.has_signature()) {
    PARDEV_RETURN_IF_ERROR(
        CheckSameCall(roster, rank_a, a.signature(), rank_b, b.signature()));
  }
  if (a.text() != b.text()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the processes disagree on the execution: ",
        census_.Describe(a.header.source), " started ", a.text(), ", but ",
        census_.Describe(b.header.source), " started ", b.text(),
        "; start the same executions, in the same order, in every process"));
  }
  if (a.has_signature() == b.has_signature()) return absl::OkStatus();
  return a.has_signature()
             ? DesertionError(roster, rank_a, a.signature(), rank_b)
             : DesertionError(roster, rank_b, b.signature(), rank_a);
}

const std::byte* Ballot::EnclosureOf(int process) const {
  const int distance = (wire_.index() + wire_.size() - process) % wire_.size();
  return counted_[distance - 1]->enclosure();
}

}  // namespace pardev::internal::mpi
