#include "collectives/distributed/agreement.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "collectives/agreement.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {

void Agreement::ForgetRoundsBefore(uint64_t round) {
  std::erase_if(waiting_, [round](const MessagePtr& vote) {
    return vote->header.round < round;
  });
}

const Message* Agreement::FindEarly(uint64_t round, uint64_t number) const {
  const auto found =
      std::ranges::find_if(waiting_, [&](const MessagePtr& vote) {
        return vote->header.round == round && vote->header.number == number;
      });
  return found == waiting_.end() ? nullptr : found->get();
}

void Agreement::Cast(MessagePtr vote) {
  vote->header.source = transport_.index();
  const size_t payload_bytes = vote->inline_payload_size();
  vote->SetInlinePayloadSize(0);
  MessagePtr previous = std::exchange(own_, transport_.Copy(*vote));
  vote->SetInlinePayloadSize(payload_bytes);
  step_ = 0;
  BeginStep(std::move(vote));
  // Only now, while the votes travel.
  if (previous != nullptr) transport_.Recycle(std::move(previous));
  counted_.resize(transport_.distances().size());
  for (MessagePtr& old : counted_) {
    if (old != nullptr) transport_.Recycle(std::move(old));
  }
}

size_t Agreement::EndOfStep() const {
  return std::min(step_ + kRadix - 1, transport_.distances().size());
}

void Agreement::BeginStep(MessagePtr vote) {
  missing_ = EndOfStep() - step_;
  for (size_t i = step_ + 1; i < EndOfStep(); ++i) {
    transport_.Send(transport_.Ahead(transport_.distances()[i]),
                    transport_.Copy(*vote));
  }
  transport_.Send(transport_.Ahead(transport_.distances()[step_]),
                  std::move(vote));
}

MessagePtr Agreement::Take(int process) {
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

absl::StatusOr<bool> Agreement::Count() {
  while (missing_ != 0) {
    for (size_t i = step_; i < EndOfStep(); ++i) {
      if (counted_[i] != nullptr) continue;
      const int process = transport_.Behind(transport_.distances()[i]);
      counted_[i] = Take(process);
      if (counted_[i] == nullptr) {
        if (transport_.StateOf(process) == PeerState::kClosed)
          return membership_.DepartureError(process);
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
    if (step_ < transport_.distances().size())
      BeginStep(transport_.Copy(*own_));
  }
  return transport_.HasSent(MessageType::kVote);
}

absl::Status Agreement::Compare(const Message& vote) const {
  const bool own_is_first = transport_.index() < vote.header.source;
  const Message& a = own_is_first ? *own_ : vote;
  const Message& b = own_is_first ? vote : *own_;
  const int rank_a = membership_.FirstRankOf(a.header.source);
  const int rank_b = membership_.FirstRankOf(b.header.source);
  const RankTable& rank_table = membership_.rank_table();
  if (a.has_signature() && b.has_signature()) {
    PARDEV_RETURN_IF_ERROR(CheckSameCall(rank_table, rank_a, a.signature(),
                                         rank_b, b.signature()));
  }
  if (a.text() != b.text()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the processes disagree on the execution: ",
        membership_.Describe(a.header.source), " started ", a.text(), ", but ",
        membership_.Describe(b.header.source), " started ", b.text(),
        "; start the same executions, in the same order, in every process"));
  }
  if (a.has_signature() == b.has_signature()) return absl::OkStatus();
  return a.has_signature()
             ? PeerExitedError(rank_table, rank_a, a.signature(), rank_b)
             : PeerExitedError(rank_table, rank_b, b.signature(), rank_a);
}

const std::byte* Agreement::InlinePayloadOf(int process) const {
  int distance = transport_.index() - process;
  if (distance < 0) distance += transport_.size();
  return counted_[distance - 1]->inline_payload();
}

}  // namespace pardev::internal::distributed
