#ifndef PARDEV_COLLECTIVES_CUDA_REDUCE_H_
#define PARDEV_COLLECTIVES_CUDA_REDUCE_H_

#include <cstddef>

#include "absl/status/status.h"
#include "collectives/shared_memory/reduce_kernel.h"

namespace pardev::internal::cuda {

class Stream;

// Enqueues ReduceElements, with the very same bits, on `stream`, whose GPU must
// be able to reach all the memory. The lists of pointers are on the host, and
// are not needed after the call. Takes up to kMaxDevices inputs and outputs.
// With one input it is a copy. Up to 64 pointers in all, it neither allocates
// nor waits; a longer list is uploaded to a Buffer.
absl::Status EnqueueReduce(Stream& stream, const ReduceArguments& arguments);

struct Route {
  const std::byte* from;
  std::byte* to;
};

// Enqueues two copies of `bytes`, each of which may overwrite exactly the
// other's source.
absl::Status EnqueueExchange(Stream& stream, Route first, Route second,
                             size_t bytes);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_COLLECTIVES_CUDA_REDUCE_H_
