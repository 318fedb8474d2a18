#include "gpu/launch.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>

#include "absl/status/status.h"
#include "gpu/stream.h"

namespace pardev::internal::cuda::launch_detail {

absl::Status Launch(Stream& stream, const void* kernel, size_t blocks,
                    void** arguments) {
  const dim3 grid(static_cast<unsigned>(std::min(blocks, kMaxBlocks)));
  return stream.Enqueue("launching a kernel", [&] {
    return cudaLaunchKernel(kernel, grid, dim3(kBlockSize), arguments, 0,
                            stream.get());
  });
}

}  // namespace pardev::internal::cuda::launch_detail
