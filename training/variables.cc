#include "training/variables.h"

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/op_names.h"

namespace pardev::internal {

absl::Status CheckVariables(absl::Span<const Tensor> variables) {
  for (size_t i = 0; i < variables.size(); ++i) {
    if (variables[i] == nullptr || variables[i]->dtype() != DType::kResource) {
      return absl::InvalidArgumentError(
          absl::StrCat("entry ", i, " of the variables is not a variable"));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckGradientCount(absl::Span<const Tensor> variables,
                                absl::Span<const Tensor> gradients) {
  if (gradients.size() == variables.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "got ", gradients.size(), " gradients for ", variables.size(),
      " variables; pass null for an absent one"));
}

absl::StatusOr<Tensor> ReadVariable(Executor& executor,
                                    const Tensor& variable) {
  return executor.ExecuteOne({op_names::kReadVariableOp}, {variable});
}

absl::Status AssignVariables(Executor& executor,
                             absl::Span<const Tensor> variables,
                             absl::Span<const Tensor> values) {
  // A strict device would refuse the values, which its replicas do not.
  if (auto* const device = dynamic_cast<ParallelDevice*>(&executor)) {
    return device->Run([&](Replica& replica) {
      return AssignVariables(replica, variables, values);
    });
  }
  if (variables.size() != values.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "got ", values.size(), " values for ", variables.size(), " variables"));
  }
  Tensors pairs;
  for (size_t i = 0; i < variables.size(); ++i) {
    pairs.insert(pairs.end(), {variables[i], values[i]});
  }
  return executor.Execute({op_names::kAssign}, pairs).status();
}

absl::StatusOr<Tensor> ZerosLikeVariable(Executor& executor,
                                         const Tensor& variable) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor value, ReadVariable(executor, variable));
  return executor.ExecuteOne({op_names::kZerosLike}, {value});
}

}  // namespace pardev::internal
