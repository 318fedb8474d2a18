#ifndef PARDEV_PYTHON_SRC_CORE_TENSOR_H_
#define PARDEV_PYTHON_SRC_CORE_TENSOR_H_

#include <nanobind/nanobind.h>

#include <memory>

#include "pardev/parallel_device/tensor.h"

namespace pardev::python {

// pardev.Tensor.
struct PyTensor {
  // Null for any other object.
  static const PyTensor* From(nanobind::handle object);

  // A parallel tensor's Session, which knows how to end the device's threads.
  std::shared_ptr<const void> session;
  Tensor tensor;
};

nanobind::object ToPython(Tensor tensor,
                          std::shared_ptr<const void> session = nullptr);
nanobind::list ToPython(Tensors tensors,
                        const std::shared_ptr<const void>& session = nullptr);

void DefineTensor(nanobind::module_& module);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_TENSOR_H_
