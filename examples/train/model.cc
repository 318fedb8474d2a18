#include "model.h"

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace train {

namespace ops = pardev::ops;
using pardev::DType;
using pardev::Tensor;

absl::StatusOr<Model> Model::Create(pardev::Executor& executor,
                                    absl::Span<const int64_t> widths,
                                    uint64_t seed) {
  Model model;
  for (size_t layer = 0; layer + 1 < widths.size(); ++layer) {
    const int64_t inputs = widths[layer];
    const int64_t outputs = widths[layer + 1];
    // Glorot's uniform initialization.
    const double limit = std::sqrt(6 / static_cast<double>(inputs + outputs));
    PARDEV_ASSIGN_OR_RETURN(
        const Tensor weights,
        ops::RandomUniform(executor, {DType::kFloat32, {inputs, outputs}},
                           {.seed = seed,
                            .stream = layer,
                            .minval = -limit,
                            .maxval = limit}));
    PARDEV_ASSIGN_OR_RETURN(
        const Tensor biases,
        ops::Fill(executor, {DType::kFloat32, {outputs}}, 0));
    for (const Tensor& value : {weights, biases}) {
      PARDEV_ASSIGN_OR_RETURN(model.variables_.emplace_back(),
                              ops::MakeVariable(executor, value));
    }
  }
  return model;
}

absl::StatusOr<Tensor> Model::Logits(pardev::Executor& executor,
                                     const Tensor& images) const {
  Tensor x = images;
  for (size_t i = 0; i < variables_.size(); i += 2) {
    if (i > 0) {
      PARDEV_ASSIGN_OR_RETURN(x, ops::Relu(executor, x));
    }
    PARDEV_ASSIGN_OR_RETURN(const Tensor weights,
                            ops::ReadVariable(executor, variables_[i]));
    PARDEV_ASSIGN_OR_RETURN(const Tensor biases,
                            ops::ReadVariable(executor, variables_[i + 1]));
    PARDEV_ASSIGN_OR_RETURN(x, ops::MatMul(executor, x, weights));
    PARDEV_ASSIGN_OR_RETURN(x, ops::Add(executor, x, biases));
  }
  return x;
}

}  // namespace train
