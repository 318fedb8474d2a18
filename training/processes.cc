#include "pardev/training/processes.h"

#include "absl/status/status.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"

namespace pardev {

absl::Status ShareStatus(ParallelDevice& device, const absl::Status& status) {
  if (device.global_size() == device.size()) return status;
  const absl::Status shared = device.Run([&](Replica& replica) {
    return status.ok() ? replica.Barrier() : status;
  });
  return status.ok() ? shared : status;
}

}  // namespace pardev
