// The checks and output specs of the built-in ops that have kernels. The number
// of inputs has been checked.

#ifndef PARDEV_HOSTS_EAGER_SHAPE_FUNCTIONS_H_
#define PARDEV_HOSTS_EAGER_SHAPE_FUNCTIONS_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal {

constexpr bool IsArithmetic(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 ||
         dtype == DType::kInt32 || dtype == DType::kInt64;
}

// INVALID_ARGUMENT unless IsArithmetic(dtype).
absl::Status CheckArithmetic(DType dtype);
// INVALID_ARGUMENT unless `dtype` is float32 or float64.
absl::Status CheckFloat(DType dtype);

namespace shapes {

using Inputs = absl::Span<const TensorSpec>;
using Result = absl::StatusOr<TensorSpecs>;

Result Arithmetic(const Attributes& attributes, Inputs inputs);
Result Equal(const Attributes& attributes, Inputs inputs);
Result Unary(const Attributes& attributes, Inputs inputs);
Result FloatUnary(const Attributes& attributes, Inputs inputs);
Result ReluGrad(const Attributes& attributes, Inputs inputs);
Result Cast(const Attributes& attributes, Inputs inputs);
Result MatMul(const Attributes& attributes, Inputs inputs);
Result Sum(const Attributes& attributes, Inputs inputs);
Result Mean(const Attributes& attributes, Inputs inputs);
Result SumLike(const Attributes& attributes, Inputs inputs);
Result SumGrad(const Attributes& attributes, Inputs inputs);
Result MeanGrad(const Attributes& attributes, Inputs inputs);
Result ArgMax(const Attributes& attributes, Inputs inputs);
Result Fill(const Attributes& attributes, Inputs inputs);
Result Like(const Attributes& attributes, Inputs inputs);
Result RandomUniform(const Attributes& attributes, Inputs inputs);
Result Gather(const Attributes& attributes, Inputs inputs);
Result GatherGrad(const Attributes& attributes, Inputs inputs);
Result CrossEntropy(const Attributes& attributes, Inputs inputs);

}  // namespace shapes
}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_SHAPE_FUNCTIONS_H_
