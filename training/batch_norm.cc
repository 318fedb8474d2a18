#include "pardev/training/batch_norm.h"

#include <cmath>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_tape.h"
#include "training/op_names.h"
#include "training/recording.h"
#include "training/running_statistics.h"
#include "training/variables.h"

namespace pardev {
namespace {

namespace op = internal::op_names;
using internal::ReadVariable;

// Broadcasting would let some wrong shapes through.
absl::Status CheckInput(const Tensor& x, const TensorSpec& features) {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(x));
  PARDEV_ASSIGN_OR_RETURN(const Shape shape, x->shape());
  if (x->dtype() == features.dtype && shape.size() >= 2 &&
      shape.back() == features.shape[0]) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("this batch normalization takes ", DTypeName(features.dtype),
                   "[examples, ..., ", features.shape[0], "], but got ",
                   TensorSpec{x->dtype(), shape}.ToString()));
}

// Gives `blend` the moments of the global batch, and returns the outputs of the
// op Statistics for them.
absl::StatusOr<Tensors> Measure(Executor& executor, const Tensor& x,
                                const Tensor& mean, const Tensor& variance,
                                internal::Blend& blend) {
  Tensors inputs = {x, x};
  if (blend.shift != nullptr) inputs.push_back(blend.shift);
  PARDEV_ASSIGN_OR_RETURN(const Tensor own,
                          executor.ExecuteOne({op::kMoments}, inputs));
  PARDEV_ASSIGN_OR_RETURN(blend.moments,
                          executor.ExecuteOne({op::kCollectiveReduce}, {own}));
  return internal::StatisticsOf(executor, blend, mean, variance);
}

absl::StatusOr<Tensor> ScaleAndOffset(Executor& executor, const Tensor& x,
                                      const BatchNorm& layer) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor scale,
                          ReadVariable(executor, layer.scale()));
  PARDEV_ASSIGN_OR_RETURN(const Tensor offset,
                          ReadVariable(executor, layer.offset()));
  PARDEV_ASSIGN_OR_RETURN(const Tensor scaled,
                          executor.ExecuteOne({op::kMul}, {x, scale}));
  return executor.ExecuteOne({op::kAdd}, {scaled, offset});
}

}  // namespace

absl::StatusOr<BatchNorm> BatchNorm::Create(Executor& executor,
                                            int64_t features,
                                            const BatchNormOptions& options) {
  if (options.dtype != DType::kFloat32 && options.dtype != DType::kFloat64) {
    return absl::InvalidArgumentError(
        absl::StrCat("the dtype must be float32 or float64, but is ",
                     DTypeName(options.dtype)));
  }
  if (!(options.momentum >= 0 && options.momentum <= 1 && options.epsilon > 0 &&
        std::isfinite(options.epsilon))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "momentum must be from 0 to 1 and epsilon positive and finite, but "
        "they are ",
        options.momentum, " and ", options.epsilon));
  }
  BatchNorm layer(features, options);
  const std::pair<Tensor*, int> starts[] = {{&layer.scale_, 1},
                                            {&layer.offset_, 0},
                                            {&layer.running_mean_, 0},
                                            {&layer.running_variance_, 1}};
  for (const auto& [variable, start] : starts) {
    const Op fill = {op::kFill,
                     {{"dtype", options.dtype},
                      {"shape", Shape{features}},
                      {"value", start}}};
    PARDEV_ASSIGN_OR_RETURN(const Tensor value, executor.ExecuteOne(fill, {}));
    PARDEV_ASSIGN_OR_RETURN(*variable,
                            executor.ExecuteOne({op::kVarHandleOp}, {value}));
  }
  return layer;
}

absl::StatusOr<Tensor> BatchNorm::Train(Executor& executor,
                                        const Tensor& x) const {
  PARDEV_RETURN_IF_ERROR(CheckInput(x, {options_.dtype, {features_}}));
  PARDEV_ASSIGN_OR_RETURN(const Tensor mean,
                          ReadVariable(executor, running_mean_));
  PARDEV_ASSIGN_OR_RETURN(const Tensor variance,
                          ReadVariable(executor, running_variance_));
  internal::Blend blend = {.statistics = {op::kStatistics,
                                          {{"momentum", options_.momentum},
                                           {"epsilon", options_.epsilon}}},
                           .running_mean = running_mean_,
                           .running_variance = running_variance_};
  PARDEV_ASSIGN_OR_RETURN(Tensors statistics,
                          Measure(executor, x, mean, variance, blend));
  // The sums are float64. For float32 inputs that leaves digits to spare; for
  // float64, a mean far from 0 would cancel the variance's.
  if (options_.dtype == DType::kFloat64) {
    blend.shift = statistics[0];
    PARDEV_ASSIGN_OR_RETURN(statistics,
                            Measure(executor, x, mean, variance, blend));
  }
  // Only such a tape can take part in an optimizer's step.
  const auto* const tape = dynamic_cast<const GradientTape*>(&executor);
  if (tape != nullptr && tape->recording_ != nullptr &&
      dynamic_cast<const Replica*>(&tape->executor_) != nullptr) {
    tape->recording_->Defer(std::move(blend));
  } else {
    PARDEV_RETURN_IF_ERROR(internal::BlendNow(executor, {blend}));
  }
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor standardized,
      executor.ExecuteOne({op::kStandardize},
                          {x, statistics[0], statistics[1]}));
  return ScaleAndOffset(executor, standardized, *this);
}

absl::StatusOr<Tensor> BatchNorm::Evaluate(Executor& executor,
                                           const Tensor& x) const {
  PARDEV_RETURN_IF_ERROR(CheckInput(x, {options_.dtype, {features_}}));
  PARDEV_ASSIGN_OR_RETURN(const Tensor mean,
                          ReadVariable(executor, running_mean_));
  PARDEV_ASSIGN_OR_RETURN(Tensor spread,
                          ReadVariable(executor, running_variance_));
  const Op fill = {op::kFillBeside,
                   {{"dtype", options_.dtype},
                    {"shape", Shape{1}},
                    {"value", options_.epsilon}}};
  PARDEV_ASSIGN_OR_RETURN(const Tensor epsilon,
                          executor.ExecuteOne(fill, {spread}));
  PARDEV_ASSIGN_OR_RETURN(spread,
                          executor.ExecuteOne({op::kAdd}, {spread, epsilon}));
  PARDEV_ASSIGN_OR_RETURN(spread, executor.ExecuteOne({op::kSqrt}, {spread}));
  PARDEV_ASSIGN_OR_RETURN(Tensor y, executor.ExecuteOne({op::kSub}, {x, mean}));
  PARDEV_ASSIGN_OR_RETURN(y, executor.ExecuteOne({op::kDiv}, {y, spread}));
  return ScaleAndOffset(executor, y, *this);
}

}  // namespace pardev
