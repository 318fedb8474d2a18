#include "collectives/distributed/matcher.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/agreement.h"
#include "collectives/call.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_group.h"
#include "collectives/rendezvous.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {

void Matcher::SetRound(uint64_t round) {
  round_ = round;
  std::erase_if(offers_, [round](const MessagePtr& offer) {
    return offer->header.round < round;
  });
}

void Matcher::Post(int rank, const Call* send, const Call* receive,
                   uint64_t calls) {
  RankState& state = states_[rank];
  if (state.tag == 0) state.tag = ++last_tag_;
  state.sides = {{.call = send}, {.call = receive, .tag = state.tag}};
  ++state.transfers;
  for (const Call* call : {send, receive}) {
    if (call == nullptr) continue;
    MessagePtr offer =
        transport_.Compose({.round = round_,
                            .number = calls,
                            .value = state.tag,
                            .from = membership_.first_rank() + rank,
                            .to = call->peer,
                            .type = MessageType::kOffer});
    offer->SetSignature(*call);
    transport_.Send(membership_.ProcessOf(call->peer), std::move(offer));
  }
}

void Matcher::Withdraw(int rank, bool failed) {
  RankState& state = states_[rank];
  state.sides = {};
  state.probes.clear();
  if (failed) state.tag = 0;
}

absl::Status Matcher::Review(LocalGroup& group, uint64_t calls_before) {
  absl::Status status;
  for (MessagePtr& offer : offers_) {
    if (status.ok() && offer->header.round == round_) {
      status = Match(offer, group, calls_before);
    }
  }
  std::erase(offers_, nullptr);
  return status;
}

// Takes `offer` if it matches.
absl::Status Matcher::Match(MessagePtr& offer, LocalGroup& group,
                            uint64_t calls_before) {
  const Message::Header& header = offer->header;
  const RankTable& rank_table = membership_.rank_table();
  const Signature theirs = offer->signature();
  const bool is_send = theirs.kind == CallKind::kSend;
  const int rank = header.to - membership_.first_rank();
  TransferSide& side =
      is_send ? states_[rank].sides.receive : states_[rank].sides.send;
  if (side.is_unmatched() && side.call->peer == header.from) {
    PARDEV_RETURN_IF_ERROR(is_send
                               ? CheckTransfer(rank_table, theirs, *side.call)
                               : CheckTransfer(rank_table, *side.call, theirs));
    side.matched = true;
    if (!is_send) side.tag = header.value;
    transport_.Recycle(std::move(offer));
    return absl::OkStatus();
  }
  // A rank in the next collective stays there until the offer's rank joins it.
  const uint64_t next = calls_before + header.number + 1;
  if (group.rendezvous().StateOf(rank, next) ==
      Rendezvous::SlotState::kArrived) {
    return CheckSameCall(rank_table, header.from, theirs, header.to,
                         group.rendezvous().SignatureOf(rank, next));
  }
  // In this order, since it may have left because of an abort.
  if (group.rank_table().HasLeft(rank, round_) && !group.aborted()) {
    return PeerExitedError(rank_table, header.from, theirs, header.to);
  }
  return absl::OkStatus();
}

void Matcher::Probe(int rank) {
  Forward(rank, membership_.first_rank() + rank, states_[rank].transfers);
}

void Matcher::Forward(int rank, int origin, uint64_t transfer) {
  RankState& state = states_[rank];
  if (!state.probes.emplace(origin, transfer).second) return;
  for (const TransferSide& side : {state.sides.send, state.sides.receive}) {
    if (!side.is_unmatched()) continue;
    MessagePtr probe =
        transport_.Compose({.round = round_,
                            .number = transfer,
                            .value = origin,
                            .from = membership_.first_rank() + rank,
                            .to = side.call->peer,
                            .type = MessageType::kProbe});
    probe->SetSignature(*side.call);
    transport_.Send(membership_.ProcessOf(side.call->peer), std::move(probe));
  }
}

// The probe came after its sender's offer. If that is still unmatched, and its
// target waits too, the sender cannot go on before the target does.
absl::Status Matcher::Follow(const Message& probe) {
  const Message::Header& header = probe.header;
  const int rank = header.to - membership_.first_rank();
  const RankState& state = states_[rank];
  const auto is_its_offer = [&](const MessagePtr& offer) {
    return offer->header.round == round_ && offer->header.from == header.from &&
           offer->header.to == header.to && offer->SaysTheSameAs(probe);
  };
  if (header.round != round_ || std::ranges::none_of(offers_, is_its_offer) ||
      !(state.sides.send.is_unmatched() ||
        state.sides.receive.is_unmatched())) {
    return absl::OkStatus();
  }
  if (header.value == header.to && header.number == state.transfers) {
    return DeadlockError(membership_.rank_table(), header.from,
                         probe.signature());
  }
  Forward(rank, header.value, header.number);
  return absl::OkStatus();
}

}  // namespace pardev::internal::distributed
