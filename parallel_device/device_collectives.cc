// ParallelDevice's collectives: Replica's, on parallel tensors.

#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "device_thread/errors.h"
#include "parallel_device/launcher.h"
#include "parallel_device/mirror.h"
#include "parallel_device/task.h"
#include "parallel_device/transfer.h"
#include "pardev/collectives/reduction.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

absl::StatusOr<Tensor> ParallelDevice::RunCollective(
    absl::string_view name, const Tensor& input, const CallOptions& options,
    absl::FunctionRef<absl::StatusOr<Tensor>(Replica&, const Tensor&)> body) {
  const absl::StatusOr<Tensors> mirrored =
      internal::MirrorInputs(*this, {&input, 1});
  if (!mirrored.ok()) {
    return launcher_->Refuse(internal::WithContext(mirrored.status(), name));
  }
  const auto run = [&](Replica& replica) -> absl::StatusOr<Tensors> {
    Tensors outputs(1);
    PARDEV_ASSIGN_OR_RETURN(outputs[0], body(replica, mirrored->front()));
    return outputs;
  };
  internal::BodyTask task(Shared(), name, run);
  PARDEV_ASSIGN_OR_RETURN(Tensors outputs, RunTask(task, options));
  return std::move(outputs[0]);
}

absl::StatusOr<Tensor> ParallelDevice::AllReduce(const Tensor& input,
                                                 Reduction reduction,
                                                 const CallOptions& options) {
  return RunCollective("AllReduce", input, options,
                       [reduction](Replica& replica, const Tensor& x) {
                         return replica.AllReduce(x, reduction);
                       });
}

absl::StatusOr<Tensor> ParallelDevice::Reduce(const Tensor& input,
                                              Reduction reduction, int root,
                                              const CallOptions& options) {
  return RunCollective("Reduce", input, options,
                       [reduction, root](Replica& replica, const Tensor& x) {
                         return replica.Reduce(x, reduction, root);
                       });
}

absl::StatusOr<Tensor> ParallelDevice::Broadcast(const Tensor& input, int root,
                                                 const CallOptions& options) {
  return RunCollective("Broadcast", input, options,
                       [root](Replica& replica, const Tensor& x) {
                         return replica.Broadcast(x, root);
                       });
}

absl::StatusOr<Tensor> ParallelDevice::AllGather(const Tensor& input,
                                                 const CallOptions& options) {
  return RunCollective(
      "AllGather", input, options,
      [](Replica& replica, const Tensor& x) { return replica.AllGather(x); });
}

absl::StatusOr<Tensor> ParallelDevice::ReduceScatter(
    const Tensor& input, Reduction reduction, const CallOptions& options) {
  return RunCollective("ReduceScatter", input, options,
                       [reduction](Replica& replica, const Tensor& x) {
                         return replica.ReduceScatter(x, reduction);
                       });
}

absl::StatusOr<Tensor> ParallelDevice::AllToAll(const Tensor& input,
                                                const CallOptions& options) {
  return RunCollective(
      "AllToAll", input, options,
      [](Replica& replica, const Tensor& x) { return replica.AllToAll(x); });
}

absl::StatusOr<Tensor> ParallelDevice::Gather(const Tensor& input, int root,
                                              const CallOptions& options) {
  return RunCollective("Gather", input, options,
                       [root](Replica& replica, const Tensor& x) {
                         return replica.Gather(x, root);
                       });
}

absl::StatusOr<Tensor> ParallelDevice::Scatter(const Tensor& input, int root,
                                               const CallOptions& options) {
  return RunCollective("Scatter", input, options,
                       [root](Replica& replica, const Tensor& x) {
                         return replica.Scatter(x, root);
                       });
}

absl::StatusOr<Tensor> ParallelDevice::SendReceive(const Tensor& input,
                                                   int from, int to,
                                                   const CallOptions& options) {
  if (absl::Status refusal = internal::CheckTransfer(from, to, global_size());
      !refusal.ok()) {
    return launcher_->Refuse(refusal);
  }
  const auto transfer = [from, to](Replica& replica, const Tensor& x) {
    return internal::TransferComponent(replica, x, from, to);
  };
  return RunCollective("SendReceive", input, options, transfer);
}

absl::Status ParallelDevice::Barrier(const CallOptions& options) {
  internal::BodyTask task(Shared(), "Barrier",
                          [](Replica& replica) -> absl::StatusOr<Tensors> {
                            PARDEV_RETURN_IF_ERROR(replica.Barrier());
                            return Tensors();
                          });
  return RunTask(task, options).status();
}

}  // namespace pardev
