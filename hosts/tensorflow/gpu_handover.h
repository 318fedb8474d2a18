// Lends TensorFlow's GPU memory to the calling thread's stream, on which
// pardev's back ends work. TensorFlow knows nothing of that stream, so the host
// waits at both ends.

#ifndef PARDEV_HOSTS_TENSORFLOW_GPU_HANDOVER_H_
#define PARDEV_HOSTS_TENSORFLOW_GPU_HANDOVER_H_

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "hosts/tensorflow/c_api.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {

// The memory of `handle`, wherever that is. Blocks until TensorFlow's stream
// has written it, and has finished with any tensor that had it before.
absl::StatusOr<void*> AddressOf(TFE_TensorHandle* handle);

// Keeps TensorFlow from reusing the memory of `handle` until a RunOnGpu of this
// thread has seen the stream finish. After a failure that is a later one, or
// never.
void Lend(TFE_TensorHandle* handle);

// Calls `collectives`, and blocks until their work has ended well on every
// rank, so that TensorFlow never gets what an aborted call wrote. The replica's
// stop token ends the wait. All ranks must call it, on threads of pardev's.
absl::StatusOr<Tensors> RunOnGpu(
    Replica& replica, absl::FunctionRef<absl::StatusOr<Tensors>()> collectives);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_GPU_HANDOVER_H_
