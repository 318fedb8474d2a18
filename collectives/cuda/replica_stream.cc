#include "collectives/cuda/replica_stream.h"

#include <algorithm>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpu/device.h"
#include "gpu/stream.h"
#include "gpu/waiting.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// A wait on a healthy GPU may take longer than a very short timeout, and the
// device's watchdog enforces that one within an execution.
constexpr absl::Duration kMinTimeout = absl::Seconds(2);

absl::Status Recover(cuda::Stream& stream) {
  absl::Status status = stream.status();
  if (!status.ok()) stream.Recover();
  return status;
}

}  // namespace

// If the GPU cannot be used, the work itself will say so.
void ReplicaStream::BeginWork(absl::Duration timeout,
                              const std::stop_token& stop) {
  if (!is_current_) is_current_ = cuda::MakeCurrent(gpu_).ok();
  cuda::SetWaitLimits({std::max(timeout, kMinTimeout), stop});
  for (cuda::Stream* const stream :
       {cuda::CurrentStream(gpu_).value_or(nullptr), cuda::SpareStream(gpu_)}) {
    if (stream == nullptr) continue;
    stream->AwaitSettled();
    late_error_.Update(Recover(*stream));
  }
}

absl::Status ReplicaStream::Synchronize(absl::Duration timeout,
                                        const std::stop_token& stop) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const current,
                          cuda::CurrentStream(gpu_));
  for (cuda::Stream* const stream : {current, cuda::SpareStream(gpu_)}) {
    if (stream == nullptr) continue;
    late_error_.Update(stream->Synchronize(timeout, [&] {
      return stop.stop_requested()
                 ? absl::CancelledError("the wait was stopped")
                 : absl::OkStatus();
    }));
    late_error_.Update(Recover(*stream));
  }
  return std::exchange(late_error_, absl::OkStatus());
}

}  // namespace pardev::internal
