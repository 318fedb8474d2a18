#ifndef PARDEV_COLLECTIVES_MPI_ROLL_CALL_H_
#define PARDEV_COLLECTIVES_MPI_ROLL_CALL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "collectives/mpi/census.h"
#include "collectives/mpi/message.h"
#include "collectives/mpi/wire.h"

namespace pardev::internal::mpi {

// Finds out who holds up a call that has timed out, by asking every process.
// Nothing here waits, and every call needs the session's lock.
class RollCall {
 public:
  // Asks about call `number` of `round`.
  RollCall(const Census& census, Wire& wire, uint64_t round, uint64_t number);

  void Accept(const Message& answer);
  bool all_answered() const { return unanswered_ == 0; }

  // Who is late or silent, to follow "waiting for ", and the remedy.
  std::string Result() const;

 private:
  const Census& census_;
  const uint64_t round_;
  const uint64_t number_;
  std::vector<std::optional<std::string>> answers_;
  int unanswered_;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_ROLL_CALL_H_
