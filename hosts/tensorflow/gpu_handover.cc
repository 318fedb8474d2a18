#include "hosts/tensorflow/gpu_handover.h"

#include <stop_token>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/cuda/replica_stream.h"
#include "hosts/tensorflow/c_api.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {
namespace {

// Not Handles: the end of the thread must not free what a GPU may yet write.
thread_local std::vector<TFE_TensorHandle*> lent;

}  // namespace

absl::StatusOr<void*> AddressOf(TFE_TensorHandle* handle) {
  const CallStatus call;
  void* const address = api.TFE_TensorHandleDevicePointer(handle, call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  return address;
}

void Lend(TFE_TensorHandle* handle) {
  lent.push_back(
      api.TFE_TensorHandleCopySharingTensor(handle, CallStatus().get()));
}

absl::StatusOr<Tensors> RunOnGpu(
    Replica& replica,
    absl::FunctionRef<absl::StatusOr<Tensors>()> collectives) {
  const int gpu = replica.device().traits().cuda_device.value_or(0);
  // The device's watchdog keeps the time, and asks the replica to stop.
  constexpr absl::Duration kTimeout = absl::InfiniteDuration();
  // A temporary, since an earlier call has reported any error that this finds.
  ReplicaStream(gpu).BeginWork(kTimeout, replica.stop_token());
  absl::StatusOr<Tensors> outputs = collectives();
  if (!outputs.ok()) replica.Fail(outputs.status());
  // With no token of its own, a stopped wait still outlasts a healthy GPU's
  // work, so that a mere mismatch keeps no memory.
  const absl::Status ended =
      ReplicaStream(gpu).Synchronize(kTimeout, std::stop_token());
  if (ended.ok()) {
    for (TFE_TensorHandle* const handle : lent) {
      api.TFE_DeleteTensorHandle(handle);
    }
    lent.clear();
  }
  if (!outputs.ok()) return outputs;
  PARDEV_RETURN_IF_ERROR(ended);
  // If another process has aborted NCCL, our work may have ended on garbage.
  PARDEV_RETURN_IF_ERROR(replica.Barrier());
  return outputs;
}

}  // namespace pardev::internal::tf
