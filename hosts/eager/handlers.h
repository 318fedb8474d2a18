// The built-in ops that work on handles, and so are the same on every type of
// device. The number of inputs has been checked.

#ifndef PARDEV_HOSTS_EAGER_HANDLERS_H_
#define PARDEV_HOSTS_EAGER_HANDLERS_H_

#include <cstddef>

#include "absl/status/statusor.h"
#include "hosts/eager/op_registry.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {
class Variable;
}  // namespace pardev::internal

namespace pardev::internal::handlers {

// INVALID_ARGUMENT unless that input is a variable, or a value. The value is
// ordered for reading.
absl::StatusOr<const Variable*> VariableInput(const OpCall& call, size_t index);
absl::StatusOr<KernelInput> ValueInput(const OpCall& call, size_t index);

absl::StatusOr<Tensors> Identity(const OpCall& call);
absl::StatusOr<Tensors> Alias(const OpCall& call);
absl::StatusOr<Tensors> Reshape(const OpCall& call);
absl::StatusOr<Tensors> ReshapeLike(const OpCall& call);
absl::StatusOr<Tensors> Size(const OpCall& call);
absl::StatusOr<Tensors> Assert(const OpCall& call);
absl::StatusOr<Tensors> CollectiveReduce(const OpCall& call);

absl::StatusOr<Tensors> MakeVariable(const OpCall& call);
absl::StatusOr<Tensors> ReadVariable(const OpCall& call);
absl::StatusOr<Tensors> AssignVariable(const OpCall& call);
absl::StatusOr<Tensors> DestroyVariable(const OpCall& call);

// The kernels of these two get the value or the gradient as their input, and
// the memory of the variables, to update, as their outputs.
absl::StatusOr<Tensors> AssignAddVariable(const OpCall& call);
absl::StatusOr<Tensors> ApplyMomentum(const OpCall& call);

}  // namespace pardev::internal::handlers

#endif  // PARDEV_HOSTS_EAGER_HANDLERS_H_
