// Reads what Python callers pass. All of it needs the GIL and may raise, except
// where noted.

#ifndef PARDEV_PYTHON_SRC_CORE_ARGUMENTS_H_
#define PARDEV_PYTHON_SRC_CORE_ARGUMENTS_H_

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::python {

using internal::dlpack::ForeignArray;

// An input: a tensor of ours, or else another library's array.
struct Operand {
  // Returns the tensor, or the array on `device`. An array in the memory of a
  // GPU among `others` goes there instead. Needs no GIL.
  absl::StatusOr<Tensor> Place(
      Device& device, absl::Span<const std::shared_ptr<Device>> others) const;

  DType dtype() const { return array ? array->spec().dtype : tensor->dtype(); }

  Tensor tensor;
  std::optional<ForeignArray> array;
};

using Operands = absl::InlinedVector<Operand, 2>;

Operand ReadOperand(nanobind::handle value);

// With `same_dtype`, Python's numbers and lists take the dtype of the others.
Operands ReadOperands(const nanobind::tuple& values, bool same_dtype);

// The memory of an `out` argument, never a copy.
ForeignArray ReadDestination(nanobind::handle value);
ForeignArray DestinationOf(const Tensor& tensor);

// An op and its inputs.
struct OpCall {
  Op op;
  Operands inputs;
};

OpCall ReadOpCall(std::string_view name, nanobind::handle inputs,
                  const nanobind::dict& attributes);

Reduction ReadReduction(std::string_view name);
DType ReadDType(nanobind::handle value);
Shape ReadShape(nanobind::handle value);
// The same for an array of counts too.
Shape ReadCounts(nanobind::handle value);
std::string ReadPath(nanobind::handle value);
std::optional<absl::Duration> ReadTimeout(std::optional<double> seconds);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_ARGUMENTS_H_
