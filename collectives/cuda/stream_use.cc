#include "collectives/cuda/stream_use.h"

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/cuda/pointers.h"
#include "collectives/local_group.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {

absl::Status StreamUse::Prepare(int gpu, const void* input, const void* output,
                                const LocalGroup& group,
                                absl::Duration timeout) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const current,
                          cuda::CurrentStream(gpu));
  if (stream_.get() != current) stream_ = current->shared_from_this();
  PARDEV_RETURN_IF_ERROR(
      current->Pace(timeout, [&] { return group.status(); }));
  // Otherwise the peers would take this rank's garbage for data.
  PARDEV_RETURN_IF_ERROR(current->status());
  PARDEV_RETURN_IF_ERROR(cuda::CheckPointers(input, output, gpu));
  PARDEV_ASSIGN_OR_RETURN(position_, cuda::BeginUse(*current, input, output));
  return absl::OkStatus();
}

}  // namespace pardev::internal
