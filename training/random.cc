#include "pardev/training/random.h"

#include <cmath>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/float_mode.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"
#include "training/op_names.h"

namespace pardev {
namespace {

absl::StatusOr<Tensor> ScaledUniform(Executor& executor, const TensorSpec& spec,
                                     uint64_t seed, uint64_t stream,
                                     bool counts_outputs) {
  PARDEV_ASSIGN_OR_RETURN(const int64_t size, ElementCount(spec.shape));
  if (spec.shape.size() < 2) {
    return absl::InvalidArgumentError(absl::StrCat(
        "weights need inputs and outputs, but these are ", spec.ToString()));
  }
  const int64_t outputs = spec.shape.back();
  const int64_t fan =
      size == 0 ? 1 : (size / outputs) + (counts_outputs ? outputs : 0);
  const internal::DefaultFloatMode default_mode;
  const double limit = std::sqrt(6 / static_cast<double>(fan));
  const Op draw = {internal::op_names::kRandomUniform,
                   {{"dtype", spec.dtype},
                    {"shape", spec.shape},
                    {"seed", seed},
                    {"stream", stream},
                    {"minval", -limit},
                    {"maxval", limit}}};
  return executor.ExecuteOne(draw, {});
}

}  // namespace

absl::StatusOr<Tensor> GlorotUniform(Executor& executor, const TensorSpec& spec,
                                     uint64_t seed, uint64_t stream) {
  return ScaledUniform(executor, spec, seed, stream, /*counts_outputs=*/true);
}

absl::StatusOr<Tensor> HeUniform(Executor& executor, const TensorSpec& spec,
                                 uint64_t seed, uint64_t stream) {
  return ScaledUniform(executor, spec, seed, stream, /*counts_outputs=*/false);
}

absl::StatusOr<Tensor> Dropout(Executor& executor, const Tensor& x,
                               int64_t first_example,
                               const DropoutOptions& options) {
  if (options.rate == 0 && x != nullptr) return x;
  const Op drop = {internal::op_names::kDropout,
                   {{"rate", options.rate},
                    {"seed", options.seed},
                    {"step", options.step},
                    {"layer", options.layer},
                    {"first_example", first_example}}};
  PARDEV_ASSIGN_OR_RETURN(Tensor result, executor.ExecuteOne(drop, {x}));
  if (ParallelTensor::From(result) == nullptr) return result;
  return absl::InvalidArgumentError(
      "Dropout would give every replica the same mask; call it within Run, "
      "with each replica's own first example");
}

}  // namespace pardev
