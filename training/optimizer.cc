#include "pardev/training/optimizer.h"

#include <algorithm>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"
#include "training/variables.h"

namespace pardev {

absl::Status Optimizer::Apply(Executor& executor,
                              absl::Span<const Tensor> gradients) {
  PARDEV_RETURN_IF_ERROR(internal::CheckGradientCount(variables_, gradients));
  if (std::all_of(gradients.begin(), gradients.end(),
                  [](const Tensor& gradient) { return gradient == nullptr; })) {
    return absl::OkStatus();
  }
  return Update(executor, gradients);
}

}  // namespace pardev
