#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_STAGED_BACKEND_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_STAGED_BACKEND_H_

#include <memory>

#include "collectives/backend.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/local_processes/staging.h"

namespace pardev::internal::local {

// The back end of the local `rank`. The first rank moves the data of all in its
// process. Every rank's input travels by itself, and values combine in rank
// order, so the bits are those of as many threads.
//
// A small input goes with the vote, and there is no second step. A large
// reduction is cut into pieces that fit the cache, of which each process
// reduces one slice for all. In any other call, each reads what it needs of the
// others' pieces.
std::unique_ptr<Backend> CreateStagedBackend(
    distributed::Coordinator& coordinator, Staging& staging, int rank);

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_STAGED_BACKEND_H_
