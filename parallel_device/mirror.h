// How inputs reach the replicas of a parallel device.

#ifndef PARDEV_PARALLEL_DEVICE_MIRROR_H_
#define PARDEV_PARALLEL_DEVICE_MIRROR_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// `tensor` must be a parallel tensor.
inline const Tensor& ComponentOf(const Tensor& tensor, int rank) {
  return static_cast<const ParallelTensor&>(*tensor).replicas()[rank];
}

// Whether every input is a tensor of `device`.
bool AllBelongTo(const ParallelDevice& device, absl::Span<const Tensor> inputs);

// Returns the inputs as tensors of `device`, copying the others to it.
absl::StatusOr<Tensors> MirrorInputs(ParallelDevice& device,
                                     absl::Span<const Tensor> inputs);

// What a strict device says to an input that is not its own.
absl::Status NotPackedError(const ParallelDevice& device, const Tensor& input);

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_MIRROR_H_
