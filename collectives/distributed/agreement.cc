#include "collectives/distributed/agreement.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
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

void Agreement::Cast() {
  own_.header.source = transport_.index();
  BeginStep(0);
  if (!objection_.ok()) objection_ = absl::OkStatus();
}

void Agreement::BeginStep(size_t step) {
  step_ = step;
  end_of_step_ = std::min(step + kRadix - 1, neighbours_.size());
  missing_ = end_of_step_ - step;
  for (size_t i = step; i < end_of_step_; ++i) {
    transport_.SendCopy(transport_.Ahead(transport_.distances()[i]), own_);
    neighbours_[i].counted = false;
  }
}

bool Agreement::Take(int process, MessagePtr& vote) {
  for (auto early = waiting_.begin(); early != waiting_.end(); ++early) {
    const Message::Header& header = (*early)->header;
    if (header.source != process || header.round != own_.header.round ||
        header.number != own_.header.number)
      continue;
    vote.swap(*early);
    MessagePtr old = std::move(*early);
    waiting_.erase(early);
    transport_.Recycle(std::move(old));
    return true;
  }
  return transport_.ReceiveVote(process, own_.header, *vote);
}

bool Agreement::Count() {
  while (missing_ != 0) {
    for (size_t i = step_; i < end_of_step_; ++i) {
      auto& [vote, counted] = neighbours_[i];
      if (counted) continue;
      const int process = transport_.Behind(transport_.distances()[i]);
      counted = Take(process, vote);
      if (!counted) {
        if (transport_.StateOf(process) != PeerState::kClosed) continue;
        objection_ = membership_.DepartureError(process);
        return true;
      }
      if (!vote->SaysTheSameAs(own_)) {
        objection_ = Compare(*vote);
        if (!objection_.ok()) return true;
      }
      own_.header.value = std::max(own_.header.value, vote->header.value);
      --missing_;
    }
    if (missing_ != 0) return false;
    if (end_of_step_ < neighbours_.size()) BeginStep(end_of_step_);
  }
  return transport_.HasSent(MessageType::kVote);
}

absl::Status Agreement::Compare(const Message& vote) const {
  const bool own_is_first = transport_.index() < vote.header.source;
  const Message& a = own_is_first ? own_ : vote;
  const Message& b = own_is_first ? vote : own_;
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

}  // namespace pardev::internal::distributed
