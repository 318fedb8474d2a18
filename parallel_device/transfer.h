// ParallelDevice::SendReceive, as each replica does it.

#ifndef PARDEV_PARALLEL_DEVICE_TRANSFER_H_
#define PARDEV_PARALLEL_DEVICE_TRANSFER_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// INVALID_ARGUMENT unless both are ranks of a group of `size`.
absl::Status CheckTransfer(int from, int to, int size);

// Gives rank `to` the component of rank `from`, whatever its shape, and any
// other rank its own. `tensor` is one of the running parallel device.
absl::StatusOr<Tensor> TransferComponent(Replica& replica, const Tensor& tensor,
                                         int from, int to);

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_TRANSFER_H_
