#ifndef PARDEV_HOSTS_TENSORFLOW_SHORTCUTS_H_
#define PARDEV_HOSTS_TENSORFLOW_SHORTCUTS_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/op_traits.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {

// The output of an op that needs no kernel, or null if this one does: a Shape,
// a Reshape to the same shape, or a Sum over no axis. The eager gradient of
// every arithmetic op runs all three, so they are a third of a training step's
// ops. `inputs` are parallel tensors.
absl::StatusOr<Tensor> TryShortcut(OpTraits::Role role,
                                   const TFE_OpAttrs* attributes,
                                   absl::Span<const Tensor> inputs);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_SHORTCUTS_H_
