#include "pardev/parallel_device/executor.h"

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

absl::StatusOr<Tensor> Executor::ExecuteOne(const Op& op,
                                            absl::Span<const Tensor> inputs) {
  PARDEV_ASSIGN_OR_RETURN(Tensors outputs, Execute(op, inputs));
  if (outputs.size() != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(op.name, " has ", outputs.size(),
                     " outputs, not one; call Execute to get them"));
  }
  return std::move(outputs[0]);
}

}  // namespace pardev
