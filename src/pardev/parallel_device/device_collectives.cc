// ParallelDevice's collectives: Replica's, on parallel tensors.

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/launcher.h"
#include "pardev/parallel_device/mirror.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/task.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

// A spec travels as its dtype, its number of dimensions and those.
constexpr int64_t kSpecWords = 2 + kMaxRank;

absl::Status SendSpec(Replica& replica, const Tensor& tensor, int to) {
  PARDEV_ASSIGN_OR_RETURN(
      const TensorSpec spec,
      internal::ComponentOf(tensor, replica.local_rank())->spec());
  std::vector<int64_t> words = {static_cast<int64_t>(spec.dtype),
                                std::ssize(spec.shape)};
  words.insert(words.end(), spec.shape.begin(), spec.shape.end());
  words.resize(kSpecWords);
  PARDEV_ASSIGN_OR_RETURN(const Tensor message,
                          MakeTensor<int64_t>(replica.device(), words));
  return replica.Send(message, to);
}

absl::StatusOr<TensorSpec> ReceiveSpec(Replica& replica, int from) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor message,
                          replica.Receive({DType::kInt64, {kSpecWords}}, from));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> words,
                          ToVector<int64_t>(message));
  const int64_t dimensions = std::min<int64_t>(words[1], kMaxRank);
  return TensorSpec{static_cast<DType>(words[0]),
                    Shape(words.begin() + 2, words.begin() + 2 + dimensions)};
}

}  // namespace

absl::StatusOr<Tensor> ParallelDevice::RunCollective(
    absl::string_view name, const Tensor& input, const CallOptions& options,
    absl::FunctionRef<absl::StatusOr<Tensor>(Replica&, const Tensor&)> body) {
  const absl::StatusOr<Tensors> mirrored =
      internal::MirrorInputs(*this, {&input, 1});
  if (!mirrored.ok()) {
    return launcher_->Refuse(internal::WithContext(mirrored.status(), name));
  }
  internal::BodyTask task(Shared(), name,
                          [&](Replica& replica) -> absl::StatusOr<Tensors> {
                            Tensors outputs(1);
        PARDEV_ASSIGN_OR_RETURN(outputs[0], body(replica, mirrored->front()));
                            return outputs;
                          });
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

absl::StatusOr<Tensor> ParallelDevice::SendReceive(const Tensor& input,
                                                   int from, int to,
                                                   const CallOptions& options) {
  if (from < 0 || from >= global_size() || to < 0 || to >= global_size()) {
    return launcher_->Refuse(absl::InvalidArgumentError(
        absl::StrCat("cannot send from rank ", from, " to rank ", to,
                     "; the ranks are 0 to ", global_size() - 1)));
  }
  const auto is_local = [&](int rank) {
    return rank >= first_rank() && rank < first_rank() + size();
  };
  const bool crosses = is_local(from) != is_local(to);
  const auto transfer = [&](Replica& replica,
                            const Tensor& x) -> absl::StatusOr<Tensor> {
    if (from != to && replica.rank() == to) {
      PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec,
                              crosses ? ReceiveSpec(replica, from) :
                              internal::ComponentOf(x, from - first_rank())->spec());
      return replica.Receive(spec, from);
    }
    if (from != to && replica.rank() == from) {
      if (crosses) PARDEV_RETURN_IF_ERROR(SendSpec(replica, x, to));
      PARDEV_RETURN_IF_ERROR(replica.Send(x, to));
    }
    return replica.Local(x);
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
