// The CUDA back end in a build without the toolkit.

#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/cuda_backend.h"
#include "collectives/cuda/replica_stream.h"
#include "gpu/device.h"

namespace pardev::internal {

absl::Status ConnectGpus(absl::Span<const int> gpus) {
  return cuda::CheckDevice(gpus.front());
}

// Never called, since ConnectGpus always fails.
CommunicatorSet CreateCudaCommunicatorSet(
    absl::Span<const int> /*gpus*/, const std::vector<std::string>& /*names*/,
    absl::Duration /*timeout*/, Completion /*completion*/) {
  return {};
}

void ReplicaStream::BeginWork(absl::Duration /*timeout*/,
                              const std::stop_token& /*stop*/) {
  is_current_ = cuda::MakeCurrent(gpu_).ok();
}

absl::Status ReplicaStream::Synchronize(absl::Duration /*timeout*/,
                                        const std::stop_token& /*stop*/) {
  return late_error_;
}

}  // namespace pardev::internal
