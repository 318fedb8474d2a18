#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_MATCHER_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_MATCHER_H_

#include <cstdint>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_group.h"
#include "collectives/pending_transfer.h"

namespace pardev::internal::distributed {

// Matches sends with receives, wherever the two ranks are, and has their data
// moved. Nothing here waits, and every call needs the transport's lock.
//
// A send is offered to the receiver's process, with its data if that is small.
// The match is made there, and an acceptance goes back. A receive is offered
// too, but only so that a peer which will never send can say so.
class Matcher {
 public:
  Matcher(const Membership& membership, Transport& transport)
      : membership_(membership),
        transport_(transport),
        states_(membership.local_ranks()) {}

  void SetRound(uint64_t round);

  // `calls` is how many collectives this round has had. An error if `transfer`
  // disagrees with its counterpart; even then it must be withdrawn.
  absl::Status Post(PendingTransfer& transfer, uint64_t calls);
  // Forgets a transfer, unless it is done.
  void Withdraw(PendingTransfer& transfer);

  // Takes an offer, which may be of a later round, an acceptance or a probe.
  // Once the round has `failed`, nothing more matches. Fails as Post does, and
  // for a probe that has come back.
  absl::Status Accept(MessagePtr message, bool failed);

  // Moves what data it can.
  absl::Status Advance();

  bool has_offers() const { return !offers_.empty(); }
  bool has_transfers() const { return !unmatched_.empty() || is_moving(); }
  bool is_moving() const { return !moving_.empty(); }
  // Grows whenever a transfer gets any further.
  uint64_t steps() const { return steps_; }

  // An error if an offer is for a rank that has returned, or that is held up in
  // a collective. `group` had had `calls_before` collectives when the round
  // began.
  absl::Status CheckOffers(LocalGroup& group, uint64_t calls_before) const;

  // A blocked local `rank` that has waited for a while sends a probe along the
  // chain of ranks that wait for each other.
  void Probe(int rank);

 private:
  struct RankState {
    uint64_t transfers = 0;                     // Blocking ones, so far.
    std::set<std::pair<int, uint64_t>> probes;  // Passed on during the last.
  };

  struct Moving {
    PendingTransfer* transfer;
    int channel;  // 0 if the data, if any, came with the offer.
    std::unique_ptr<Mover> mover;  // Null then.
  };

  MessagePtr Compose(MessageType type, const PendingTransfer& transfer, int to,
                     uint64_t number);
  bool Fits(const PendingTransfer& receive, const Message& offer) const;
  absl::Status Match(PendingTransfer& receive, Message& offer);
  void OnAcceptance(const Message::Header& header);
  void StartMoving(PendingTransfer& transfer, int peer, int channel);
  PendingTransfer* FindSend(const Message::Header& header) const;
  void Forward(int rank, int origin, uint64_t transfer);
  absl::Status Follow(const Message& probe);

  const Membership& membership_;
  Transport& transport_;
  uint64_t round_ = 0;
  // An acceptance goes to the oldest send that fits, so after this none can be
  // placed.
  bool has_withdrawn_a_send_ = false;
  uint64_t steps_ = 0;
  std::vector<RankState> states_;
  // All three are oldest first.
  std::vector<PendingTransfer*> unmatched_;
  std::vector<Moving> moving_;
  std::vector<MessagePtr> offers_;  // Unmatched.
  // Data may yet arrive on the channel of a failed receive, so it is never
  // reused.
  int channels_ = 0;
  std::vector<int> free_channels_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_MATCHER_H_
