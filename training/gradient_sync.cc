#include "pardev/training/gradient_sync.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/gradient_presence.h"
#include "training/op_names.h"
#include "training/variables.h"

namespace pardev {
namespace {

namespace op = internal::op_names;

absl::Status CheckLosses(const Tensor& losses) {
  if (losses != nullptr && IsFloat(losses->dtype())) return absl::OkStatus();
  return absl::InvalidArgumentError("ShareOfMean takes a float tensor");
}

absl::StatusOr<Tensor> SumOver(Executor& executor, const Tensor& losses,
                               const Tensor& divisor) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor sum,
                          executor.ExecuteOne({op::kSum}, {losses}));
  return executor.ExecuteOne({op::kDiv}, {sum, divisor});
}

}  // namespace

absl::StatusOr<Tensor> ShareOfMean(Executor& executor, const Tensor& losses) {
  PARDEV_RETURN_IF_ERROR(CheckLosses(losses));
  PARDEV_ASSIGN_OR_RETURN(Tensor count,
                          executor.ExecuteOne({op::kSize}, {losses}));
  PARDEV_ASSIGN_OR_RETURN(
      count, executor.ExecuteOne({op::kCollectiveReduce,
                                  {{"merge_op", op::kAdd}, {"final_op", "Id"}}},
                                 {count}));
  PARDEV_ASSIGN_OR_RETURN(
      count,
      executor.ExecuteOne({op::kCast, {{"dtype", losses->dtype()}}}, {count}));
  return SumOver(executor, losses, count);
}

absl::StatusOr<Tensor> ShareOfMean(Executor& executor, const Tensor& losses,
                                   int64_t global_count) {
  PARDEV_RETURN_IF_ERROR(CheckLosses(losses));
  if (global_count <= 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "ShareOfMean needs a positive global count, but got ", global_count));
  }
  static const Shape kScalar;
  const Op fill = {op::kFill,
                   {{"dtype", losses->dtype()},
                    {"shape", kScalar},
                    {"value", static_cast<double>(global_count)}}};
  PARDEV_ASSIGN_OR_RETURN(const Tensor count, executor.ExecuteOne(fill, {}));
  return SumOver(executor, losses, count);
}

absl::StatusOr<Tensors> AllReduceGradients(Replica& replica,
                                           absl::Span<const Tensor> variables,
                                           absl::Span<const Tensor> gradients,
                                           Reduction reduction) {
  PARDEV_RETURN_IF_ERROR(internal::CheckVariables(variables));
  PARDEV_RETURN_IF_ERROR(internal::CheckGradientCount(variables, gradients));
  internal::GradientPresence own;
  for (const Tensor& gradient : gradients)
    own.present.push_back(gradient != nullptr);
  PARDEV_ASSIGN_OR_RETURN(const internal::GradientPresence all,
                          internal::ReduceGradientPresence(replica, own));
  Tensors results(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!all.present[i]) continue;
    Tensor local = gradients[i];
    if (local == nullptr) {
      PARDEV_ASSIGN_OR_RETURN(
          local, internal::ZerosLikeVariable(replica, variables[i]));
    }
    PARDEV_ASSIGN_OR_RETURN(results[i], replica.size() == 1
                                            ? replica.Local(local)
                                            : replica.AllReduce(local, reduction));
  }
  return results;
}

absl::StatusOr<Tensors> AllReduceGradients(ParallelDevice& device,
                                           absl::Span<const Tensor> variables,
                                           absl::Span<const Tensor> gradients,
                                           Reduction reduction,
                                           const CallOptions& options) {
  const auto reduce = [&](Replica& replica) -> absl::StatusOr<Tensors> {
    PARDEV_ASSIGN_OR_RETURN(
        Tensors reduced,
        AllReduceGradients(replica, variables, gradients, reduction));
    // Only tensors can be packed.
    reduced.erase(std::remove(reduced.begin(), reduced.end(), nullptr),
                  reduced.end());
    return reduced;
  };
  PARDEV_ASSIGN_OR_RETURN(Tensors packed, device.RunAndPack(reduce, options));
  Tensors results(gradients.size());
  size_t next = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] != nullptr) results[i] = std::move(packed[next++]);
  }
  return results;
}

}  // namespace pardev
