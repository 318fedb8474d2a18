// Parallel tensors as TensorFlow's handles.

#ifndef PARDEV_HOSTS_TENSORFLOW_PARALLEL_HANDLE_H_
#define PARDEV_HOSTS_TENSORFLOW_PARALLEL_HANDLE_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "hosts/tensorflow/c_api.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {

// Gives what TensorFlow is told in place of `shape`, which holds a -1.
using UnevenShapeHook = absl::StatusOr<Shape> (*)(const ParallelTensor& tensor,
                                                  Shape shape);

// A new handle to `tensor`: a ComponentTensor, or a ParallelTensor of those on
// a registered device. `on_uneven` may be null.
absl::StatusOr<Handle> ToHandle(TFE_Context* context, Tensor tensor,
                                UnevenShapeHook on_uneven);

// The parallel tensor behind a handle that lives on a registered device.
const Tensor& FromHandle(TFE_TensorHandle* handle);

// The first component of a parallel tensor, if all are equal. Otherwise
// UNIMPLEMENTED, which TensorFlow's Python takes to mean "not one constant".
absl::StatusOr<Tensor> CommonValue(const Tensor& tensor);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_PARALLEL_HANDLE_H_
