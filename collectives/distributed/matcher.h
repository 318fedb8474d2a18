#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_MATCHER_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_MATCHER_H_

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_group.h"

namespace pardev::internal::distributed {

// A send or a receive of a rank of this process.
struct TransferSide {
  bool is_unmatched() const { return call != nullptr && !matched; }

  const Call* call = nullptr;
  bool matched = false;  // The peer has made the counterpart.
  int tag = 0;           // Of the data, once matched. The receiver chooses it.
};

// One rank's transfer.
struct TransferSides {
  TransferSide send;
  TransferSide receive;
};

// Matches sends with receives, wherever the two ranks are: each sends an offer
// to the other's process. Nothing here waits, and every call needs the
// transport's lock. Ranks are local.
class Matcher {
 public:
  Matcher(const Membership& membership, Transport& transport)
      : membership_(membership),
        transport_(transport),
        states_(membership.local_ranks()) {}

  void SetRound(uint64_t round);

  // Keeps an offer, which may be of a later round.
  void Accept(MessagePtr offer) { offers_.push_back(std::move(offer)); }
  bool has_offers() const { return !offers_.empty(); }

  // Either call may be null; both must last until Withdraw. `calls` is how many
  // collectives this round has had.
  void Post(int rank, const Call* send, const Call* receive, uint64_t calls);
  // If `failed`, data may yet arrive under the rank's tag, so it gets another.
  void Withdraw(int rank, bool failed);
  const TransferSides& SidesOf(int rank) const { return states_[rank].sides; }

  // Matches what it can. An error if an offer disagrees with its counterpart,
  // or is for a rank that has returned or is in a collective. `group` had had
  // `calls_before` collectives when the round began.
  absl::Status Review(LocalGroup& group, uint64_t calls_before);

  // A rank that has waited for a while sends a probe along the chain of ranks
  // that wait for each other. If it comes back, Follow gives an error.
  void Probe(int rank);
  absl::Status Follow(const Message& probe);

 private:
  struct RankState {
    TransferSides sides;
    int tag = 0;
    uint64_t transfers = 0;
    std::set<std::pair<int, uint64_t>> probes;  // Passed on in this transfer.
  };

  absl::Status Match(MessagePtr& offer, LocalGroup& group,
                     uint64_t calls_before);
  void Forward(int rank, int origin, uint64_t transfer);

  const Membership& membership_;
  Transport& transport_;
  uint64_t round_ = 0;
  int last_tag_ = 0;
  std::vector<RankState> states_;
  std::vector<MessagePtr> offers_;  // Unmatched, in order of arrival.
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_MATCHER_H_
