#include "collectives/distributed/matcher.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "collectives/agreement.h"
#include "collectives/blocks.h"
#include "collectives/call.h"
#include "collectives/rendezvous.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

bool GoesWithTheOffer(const PendingTransfer& transfer) {
  return !transfer.only_matches && transfer.call->bytes <= kInlinePayloadBytes;
}

bool OffersToSend(const Message& offer) {
  return offer.signature().kind == CallKind::kSend;
}

}  // namespace

void Matcher::SetRound(uint64_t round) {
  round_ = round;
  has_withdrawn_a_send_ = false;
  std::erase_if(offers_, [round](const MessagePtr& offer) {
    return offer->header.round < round;
  });
}

MessagePtr Matcher::Compose(MessageType type, const PendingTransfer& transfer,
                            int to, uint64_t number) {
  MessagePtr message =
      transport_.Compose({.round = round_,
                          .number = number,
                          .value = transfer.call->tag,
                          .from = membership_.first_rank() + transfer.rank,
                          .to = to,
                          .type = type,
                          .blocking = transfer.blocking});
  if (type != MessageType::kAcceptance) message->SetSignature(*transfer.call);
  return message;
}

absl::Status Matcher::Post(PendingTransfer& transfer, uint64_t calls) {
  PARDEV_RETURN_IF_ERROR(CheckRoomForTransfer(unmatched_.size()));
  unmatched_.push_back(&transfer);
  transfer.state = PendingTransfer::State::kPosted;
  if (transfer.blocking) {
    ++states_[transfer.rank].transfers;
    states_[transfer.rank].probes.clear();
  }
  const auto found = std::ranges::find_if(
      offers_, [&](const MessagePtr& offer) { return Fits(transfer, *offer); });
  if (found != offers_.end()) {
    MessagePtr offer = std::move(*found);
    offers_.erase(found);
    PARDEV_RETURN_IF_ERROR(Match(transfer, *offer));
    transport_.Recycle(std::move(offer));
    return absl::OkStatus();
  }
  const Call& call = *transfer.call;
  if (call.peer == kAnySource) return absl::OkStatus();
  MessagePtr offer = Compose(MessageType::kOffer, transfer, call.peer, calls);
  if (transfer.sends() && GoesWithTheOffer(transfer)) {
    CopyBytes(offer->inline_payload(), call.input, call.bytes);
    offer->SetInlinePayloadSize(call.bytes);
  }
  transport_.Send(membership_.ProcessOf(call.peer), std::move(offer));
  return absl::OkStatus();
}

void Matcher::Withdraw(PendingTransfer& transfer) {
  if (transfer.state == PendingTransfer::State::kDone) return;
  if (std::erase(unmatched_, &transfer) != 0 && transfer.sends())
    has_withdrawn_a_send_ = true;
  const auto is_it = [&](const Moving& moving) {
    return moving.transfer == &transfer;
  };
  if (std::erase_if(moving_, is_it) != 0) transport_.OnDataAbandoned();
  transfer.state = PendingTransfer::State::kIdle;
}

absl::Status Matcher::Accept(MessagePtr message, bool failed) {
  const Message::Header& header = message->header;
  const auto is_rank_of = [&](int rank, int process) {
    return rank >= membership_.FirstRankOf(process) &&
           rank < membership_.FirstRankOf(process + 1);
  };
  if (!is_rank_of(header.from, header.source) ||
      !is_rank_of(header.to, membership_.index())) {
    return absl::DataLossError(absl::StrCat(
        "a message from ", membership_.Describe(header.source), " is damaged"));
  }
  const bool is_live = header.round == round_ && !failed;
  if (header.type == MessageType::kAcceptance) {
    if (header.round == round_ && !has_withdrawn_a_send_) OnAcceptance(header);
  } else if (header.type == MessageType::kProbe) {
    if (is_live) PARDEV_RETURN_IF_ERROR(Follow(*message));
  } else if (is_live || header.round > round_) {
    const auto receive =
        std::ranges::find_if(unmatched_, [&](const PendingTransfer* transfer) {
          return Fits(*transfer, *message);
        });
    if (receive == unmatched_.end()) {
      offers_.push_back(std::move(message));
      return absl::OkStatus();
    }
    PARDEV_RETURN_IF_ERROR(Match(**receive, *message));
  }
  transport_.Recycle(std::move(message));
  return absl::OkStatus();
}

bool Matcher::Fits(const PendingTransfer& receive, const Message& offer) const {
  const Message::Header& header = offer.header;
  return !receive.sends() && header.round == round_ &&
         header.to == membership_.first_rank() + receive.rank &&
         receive.Takes(header.from, header.value) && OffersToSend(offer);
}

absl::Status Matcher::Match(PendingTransfer& receive, Message& offer) {
  const Call& call = *receive.call;
  const int sender = offer.header.from;
  Signature send = offer.signature();
  send.peer = offer.header.to;
  PARDEV_RETURN_IF_ERROR(
      CheckTransfer(membership_.rank_table(), sender, send, call));
  int channel = 0;
  if (GoesWithTheOffer(receive)) {
    if (offer.inline_payload_size() != call.bytes) {
      return absl::DataLossError(
          absl::StrCat("the data for ", call.ToString(), " is damaged"));
    }
    CopyBytes(call.output, offer.inline_payload(), call.bytes);
  } else if (!receive.only_matches) {
    if (free_channels_.empty()) free_channels_.push_back(++channels_);
    channel = free_channels_.back();
    free_channels_.pop_back();
  }
  StartMoving(receive, sender, channel);
  transport_.Send(offer.header.source,
                  Compose(MessageType::kAcceptance, receive, sender, channel));
  return absl::OkStatus();
}

// The oldest unmatched send to the rank that `header` is from, with its tag.
PendingTransfer* Matcher::FindSend(const Message::Header& header) const {
  const auto found =
      std::ranges::find_if(unmatched_, [&](const PendingTransfer* send) {
        return send->sends() &&
               membership_.first_rank() + send->rank == header.to &&
               send->call->peer == header.from &&
               send->call->tag == header.value;
      });
  return found == unmatched_.end() ? nullptr : *found;
}

void Matcher::OnAcceptance(const Message::Header& header) {
  const auto its_offer =
      std::ranges::find_if(offers_, [&](const MessagePtr& offer) {
        const Message::Header& other = offer->header;
        return other.round == round_ && other.from == header.from &&
               other.to == header.to && other.value == header.value &&
               !OffersToSend(*offer);
      });
  if (its_offer != offers_.end()) {
    MessagePtr offer = std::move(*its_offer);
    offers_.erase(its_offer);
    transport_.Recycle(std::move(offer));
  }
  if (PendingTransfer* const send = FindSend(header)) {
    StartMoving(*send, header.from, static_cast<int>(header.number));
  }
}

void Matcher::StartMoving(PendingTransfer& transfer, int peer, int channel) {
  moving_.push_back({&transfer, channel,
                     channel == 0 ? nullptr
                                  : transport_.CreateMover(
                                        *transfer.call,
                                        membership_.ProcessOf(peer), channel)});
  unmatched_.erase(std::ranges::find(unmatched_, &transfer));
  transfer.peer = peer;
  transfer.state = PendingTransfer::State::kMatched;
  ++steps_;
}

absl::Status Matcher::Advance() {
  const absl::Cleanup remove_done = [this] {
    std::erase_if(moving_, [](const Moving& moving) {
      return moving.transfer == nullptr;
    });
  };
  for (auto& [transfer, channel, mover] : moving_) {
    if (mover != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(const bool moved, mover->Advance());
      if (moved) ++steps_;
      if (!mover->finished()) continue;
    }
    if (!transfer->sends()) {
      // Its rank may make no more calls, and the sender must still hear.
      if (!transport_.HasSent(MessageType::kAcceptance)) continue;
      if (channel != 0) free_channels_.push_back(channel);
    }
    std::exchange(transfer, nullptr)->state = PendingTransfer::State::kDone;
    ++steps_;
  }
  return absl::OkStatus();
}

absl::Status Matcher::CheckOffers(LocalGroup& group,
                                  uint64_t calls_before) const {
  const RankTable& rank_table = membership_.rank_table();
  for (const MessagePtr& offer : offers_) {
    const Message::Header& header = offer->header;
    if (header.round != round_) continue;
    const int rank = header.to - membership_.first_rank();
    // A rank in the next collective stays there until the offer's rank joins
    // it.
    const uint64_t next = calls_before + header.number + 1;
    if (header.blocking != 0 &&
        group.rendezvous().StateOf(rank, next) ==
            Rendezvous::SlotState::kArrived &&
        !group.rank_table().IsAsynchronous(rank)) {
      return CheckSameCall(rank_table, header.from, offer->signature(),
                           header.to,
                           group.rendezvous().SignatureOf(rank, next));
    }
    // In this order, since it may have left because of an abort.
    if (group.rank_table().HasLeft(rank, round_) && !group.aborted()) {
      return PeerExitedError(rank_table, header.from, offer->signature(),
                             header.to);
    }
  }
  return absl::OkStatus();
}

void Matcher::Probe(int rank) {
  Forward(rank, membership_.first_rank() + rank, states_[rank].transfers);
}

// A probe's number has its origin and that rank's count of transfers.
void Matcher::Forward(int rank, int origin, uint64_t transfer) {
  if (!states_[rank].probes.emplace(origin, transfer).second) return;
  for (const PendingTransfer* side : unmatched_) {
    if (side->rank != rank || !side->blocking) continue;
    const int peer = side->call->peer;
    transport_.Send(membership_.ProcessOf(peer),
                    Compose(MessageType::kProbe, *side, peer,
                            (transfer * kMaxGlobalRanks) + origin));
  }
}

// The probe came after its sender's offer. If that is still unmatched, and its
// target waits too, the sender cannot go on before the target does.
absl::Status Matcher::Follow(const Message& probe) {
  const Message::Header& header = probe.header;
  const int rank = header.to - membership_.first_rank();
  const auto is_its_offer = [&](const MessagePtr& offer) {
    return offer->header.round == round_ && offer->header.from == header.from &&
           offer->header.to == header.to && offer->SaysTheSameAs(probe);
  };
  const auto blocks_the_target = [&](const PendingTransfer* side) {
    return side->rank == rank && side->blocking;
  };
  const bool is_about_to_match =
      !OffersToSend(probe) && FindSend(header) != nullptr;
  if (is_about_to_match || std::ranges::none_of(offers_, is_its_offer) ||
      std::ranges::none_of(unmatched_, blocks_the_target)) {
    return absl::OkStatus();
  }
  const auto origin = static_cast<int>(header.number % kMaxGlobalRanks);
  const uint64_t transfer = header.number / kMaxGlobalRanks;
  if (origin == header.to && transfer == states_[rank].transfers) {
    return DeadlockError(membership_.rank_table(), header.from,
                         probe.signature(), header.to);
  }
  Forward(rank, origin, transfer);
  return absl::OkStatus();
}

}  // namespace pardev::internal::distributed
