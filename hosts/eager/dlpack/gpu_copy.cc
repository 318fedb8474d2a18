#include "hosts/eager/dlpack/gpu_copy.h"

#include <cstddef>

#include "absl/status/status.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::dlpack {

absl::Status CopyOnGpu(int ordinal, void* to, const void* from, size_t bytes) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream,
                          cuda::CurrentStream(ordinal));
  PARDEV_RETURN_IF_ERROR(cuda::Copy(*stream, to, from, bytes));
  return stream->Synchronize();
}

}  // namespace pardev::internal::dlpack
