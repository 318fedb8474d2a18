#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_AGREEMENT_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_AGREEMENT_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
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
      : membership_(membership), transport_(transport) {}

  // Keeps a vote that has arrived, which may be for a later call.
  void Accept(MessagePtr vote) { waiting_.push_back(std::move(vote)); }
  void ForgetRoundsBefore(uint64_t round);

  // A vote that has arrived for a call which this process has not come to.
  const Message* FindEarly(uint64_t round, uint64_t number) const;

  void Cast(MessagePtr vote);

  // Goes on as far as the votes allow. True once the call is agreed, and an
  // error if it never will be.
  absl::StatusOr<bool> Count();

  // The vote last cast, less its inline payload. Once agreed, its value is the
  // largest of all processes.
  const Message& own() const { return *own_; }

  // What `process` sent with its vote, if there are at most kRadix processes.
  // Valid until the next is cast.
  const std::byte* InlinePayloadOf(int process) const;

 private:
  size_t EndOfStep() const;
  void BeginStep(MessagePtr vote);
  MessagePtr Take(int process);
  absl::Status Compare(const Message& vote) const;

  const Membership& membership_;
  Transport& transport_;
  MessagePtr own_;
  size_t step_ = 0;  // Its first neighbour, as an index into the distances.
  std::vector<MessagePtr> counted_;  // By the same index.
  size_t missing_ = 0;               // Of this step's votes.
  std::vector<MessagePtr> waiting_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_AGREEMENT_H_
