// The calling thread's stream on a GPU, where collectives are enqueued.

#ifndef PARDEV_TOOLS_PERF_GPU_STREAM_H_
#define PARDEV_TOOLS_PERF_GPU_STREAM_H_

#include <cstddef>

#include "absl/status/status.h"

namespace pardev::perf {

// Does not wait for the copy.
absl::Status CopyOnGpu(int gpu, void* to, const void* from, size_t bytes);

// Blocks until the stream's work has ended, and returns promptly then.
absl::Status WaitForGpu(int gpu);

}  // namespace pardev::perf

#endif  // PARDEV_TOOLS_PERF_GPU_STREAM_H_
