#include "pardev/training/sgd.h"

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/optimizer.h"

namespace pardev {

absl::StatusOr<std::unique_ptr<Optimizer>> CreateSgd(
    Executor& executor, absl::Span<const Tensor> variables,
    const SgdOptions& options) {
  return FusedOptimizer::Create(executor, variables,
                                {.kind = OptimizerKind::kSgd,
                                 .learning_rate = options.learning_rate,
                                 .momentum = options.momentum});
}

}  // namespace pardev
