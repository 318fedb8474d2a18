#ifndef PARDEV_COLLECTIVES_SHARED_MEMORY_SHARED_MEMORY_BACKEND_H_
#define PARDEV_COLLECTIVES_SHARED_MEMORY_SHARED_MEMORY_BACKEND_H_

#include <memory>

#include "collectives/backend.h"

namespace pardev::internal {

// One rank's back end, for `size` threads that share host memory.
//
// A small input travels in the payload, beside the arrival flag, and each rank
// computes its own output: one rendezvous, and no wait after it. For a large
// one the ranks swap pointers, each does its share of the work for all,
// directly on their buffers, and they wait for each other once more.
std::unique_ptr<Backend> CreateSharedMemoryBackend(int size);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_SHARED_MEMORY_SHARED_MEMORY_BACKEND_H_
