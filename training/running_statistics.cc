#include "training/running_statistics.h"

#include <cstddef>
#include <unordered_map>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"
#include "training/op_names.h"
#include "training/variables.h"

namespace pardev::internal {

absl::StatusOr<Tensors> StatisticsOf(Executor& executor, const Blend& blend,
                                     const Tensor& mean,
                                     const Tensor& variance) {
  Tensors inputs = {blend.moments, mean, variance};
  if (blend.shift != nullptr) inputs.push_back(blend.shift);
  return executor.Execute(blend.statistics, inputs);
}

absl::StatusOr<Tensors> BlendAssignments(Executor& executor,
                                         absl::Span<const Blend> blends,
                                         const Tensor& guard) {
  // Statistics blends in no NaN, so the device can decide without the host.
  Tensor zero_or_nan;
  if (guard != nullptr && !blends.empty()) {
    PARDEV_ASSIGN_OR_RETURN(
        zero_or_nan, executor.ExecuteOne({op_names::kSub}, {guard, guard}));
  }
  Tensors assignments;
  std::unordered_map<Tensor, size_t> layers;
  for (Blend blend : blends) {
    const auto [layer, is_new] =
        layers.try_emplace(blend.running_mean, assignments.size());
    if (is_new) {
      for (const Tensor& each : {blend.running_mean, blend.running_variance}) {
        assignments.push_back(each);
        PARDEV_ASSIGN_OR_RETURN(assignments.emplace_back(),
                                ReadVariable(executor, each));
      }
    }
    if (zero_or_nan != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(
          blend.moments,
          executor.ExecuteOne({op_names::kSub}, {blend.moments, zero_or_nan}));
    }
    Tensor& mean = assignments[layer->second + 1];
    Tensor& variance = assignments[layer->second + 3];
    PARDEV_ASSIGN_OR_RETURN(const Tensors statistics,
                            StatisticsOf(executor, blend, mean, variance));
    mean = statistics[2];
    variance = statistics[3];
  }
  return assignments;
}

absl::Status BlendNow(Executor& executor, absl::Span<const Blend> blends) {
  if (blends.empty()) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const Tensors assignments,
                          BlendAssignments(executor, blends));
  return executor.Execute({op_names::kAssign}, assignments).status();
}

}  // namespace pardev::internal
