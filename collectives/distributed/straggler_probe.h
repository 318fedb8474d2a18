#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_STRAGGLER_PROBE_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_STRAGGLER_PROBE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"

namespace pardev::internal::distributed {

// Finds out who holds up a call that has timed out, by asking every process.
// Nothing here waits, and every call needs the transport's lock.
class StragglerProbe {
 public:
  // Asks about call `number` of `round`.
  StragglerProbe(const Membership& membership, Transport& transport,
                 uint64_t round, uint64_t number);

  void Accept(const Message& answer);
  bool all_answered() const { return unanswered_ == 0; }

  // The processes that have not answered.
  std::vector<std::string> Silent() const;

  // Who is late or silent, to follow "waiting for ", and the remedy.
  std::string Result() const;

 private:
  const Membership& membership_;
  const uint64_t round_;
  const uint64_t number_;
  std::vector<std::optional<std::string>> answers_;
  int unanswered_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_STRAGGLER_PROBE_H_
