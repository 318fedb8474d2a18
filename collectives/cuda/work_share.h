// Which part of a collective's work each rank's GPU does.

#ifndef PARDEV_COLLECTIVES_CUDA_WORK_SHARE_H_
#define PARDEV_COLLECTIVES_CUDA_WORK_SHARE_H_

#include "absl/status/status.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "gpu/stream.h"

namespace pardev::internal::cuda {

// Enqueues this rank's share, which reads and writes its peers' buffers. No
// share touches what another writes, so all may run at once, in place too.
// Tells `backend` the algorithm.
absl::Status EnqueueShare(Stream& stream, const Call& call,
                          const CallContext& context, Backend& backend);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_COLLECTIVES_CUDA_WORK_SHARE_H_
