// Hands a file to other processes of this user, over a Unix socket in the
// abstract namespace, which leaves nothing behind.

#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_SOCKET_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_SOCKET_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/descriptor.h"

namespace pardev::internal::local {

// What comes with the file. The first field never changes its meaning.
struct Greeting {
  uint32_t version;
  int32_t processes;
};

// ALREADY_EXISTS if `name` is taken. The socket does not block.
absl::StatusOr<Descriptor> Listen(uint64_t name);

// Gives `file` to the next process that has connected, if it is this user's.
// Does not block.
void HandOver(const Descriptor& listener, const Descriptor& file,
              const Greeting& greeting);

// Blocks for `timeout` at most, and is then DEADLINE_EXCEEDED. UNAVAILABLE if
// nobody on this host and in this network namespace listens under `name`.
absl::StatusOr<Descriptor> Fetch(uint64_t name, absl::Duration timeout,
                                 Greeting& greeting);

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_SOCKET_H_
