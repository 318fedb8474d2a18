#include "tools/perf/gpu_stream.h"

#include <chrono>
#include <cstddef>

#include "absl/status/status.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::perf {
namespace {

namespace cuda = internal::cuda;

// After this long, a sleep that ends late hardly changes the time.
constexpr auto kSpinTime = std::chrono::milliseconds(200);

}  // namespace

absl::Status CopyOnGpu(int gpu, void* to, const void* from, size_t bytes) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, cuda::CurrentStream(gpu));
  return cuda::Copy(*stream, to, from, bytes);
}

absl::Status WaitForGpu(int gpu) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, cuda::CurrentStream(gpu));
  const auto limit = std::chrono::steady_clock::now() + kSpinTime;
  while (!stream->IsIdle()) {
    if (std::chrono::steady_clock::now() > limit) return stream->Synchronize();
  }
  return stream->status();
}

}  // namespace pardev::perf
