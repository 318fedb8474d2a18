// The CUDA back end: our own kernels over peer memory, within one process.

#ifndef PARDEV_COLLECTIVES_CUDA_CUDA_BACKEND_H_
#define PARDEV_COLLECTIVES_CUDA_CUDA_BACKEND_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/communicator_set.h"

namespace pardev::internal {

// Lets each of these CUDA devices reach the memory of the others, for the rest
// of the process, or says why it cannot.
absl::Status ConnectGpus(absl::Span<const int> gpus);

// When a call returns. Its work is on the calling thread's stream either way.
enum class Completion : uint8_t { kEnqueued, kFinished };

// Rank i has names[i] and is on gpus[i]. ConnectGpus must have succeeded.
CommunicatorSet CreateCudaCommunicatorSet(absl::Span<const int> gpus,
                                          const std::vector<std::string>& names,
                                          absl::Duration timeout,
                                          Completion completion);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_CUDA_CUDA_BACKEND_H_
