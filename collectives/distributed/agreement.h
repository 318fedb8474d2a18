#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_AGREEMENT_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_AGREEMENT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"

namespace pardev::internal::distributed {

// Finds out whether all processes have made the same call. Nothing here waits,
// and every call needs the transport's lock.
//
// In each step a process sends its vote to its next three neighbours, and
// compares it with those from behind. It goes on only if they agree, so one
// that has passed the last step knows that every process has voted alike.
//
// A vote's text is the name of its execution. One without a signature says that
// the process's ranks have returned.
class Agreement {
 public:
  Agreement(const Membership& membership, Transport& transport)
      : membership_(membership),
        transport_(transport),
        neighbours_(transport.distances().size()) {}

  // Keeps a vote that has arrived, which may be for a later call.
  void Accept(MessagePtr vote) { waiting_.push_back(std::move(vote)); }
  void ForgetRoundsBefore(uint64_t round);

  // A vote that has arrived for a call which this process has not come to.
  const Message* FindEarly(uint64_t round, uint64_t number) const;

  // The next vote, for the caller to fill in and cast. Once agreed, its value
  // is the largest of all processes.
  Message& own() { return own_; }
  const Message& own() const { return own_; }
  void Cast();

  // Goes on as far as the votes allow. True once the call is decided; then
  // objection() is why it will never be agreed, or OK.
  bool Count();
  const absl::Status& objection() const { return objection_; }

  // What `process` sent with its vote, if there are at most kRadix processes.
  // Valid until the next is filled in.
  const std::byte* InlinePayloadOf(int process) const {
    const int distance = transport_.index() - process;
    if (distance == 0) return own_.inline_payload();
    return neighbours_[distance + (distance < 0 ? transport_.size() : 0) - 1]
        .vote->inline_payload();
  }

 private:
  // One of those behind this process.
  struct Neighbour {
    MessagePtr vote = std::make_unique<Message>();
    bool counted = false;
  };

  void BeginStep(size_t step);
  bool Take(int process, MessagePtr& vote);
  absl::Status Compare(const Message& vote) const;

  const Membership& membership_;
  Transport& transport_;
  std::vector<Neighbour> neighbours_;  // In the order of the distances.
  // The neighbours of the current step, and how many of their votes are
  // missing.
  size_t step_ = 0;
  size_t end_of_step_ = 0;
  size_t missing_ = 0;
  absl::Status objection_;
  std::vector<MessagePtr> waiting_;
  Message own_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_AGREEMENT_H_
