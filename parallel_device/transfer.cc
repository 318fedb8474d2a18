#include "parallel_device/transfer.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "parallel_device/mirror.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {
namespace {

// A spec travels as its dtype, its number of dimensions and those.
constexpr int64_t kSpecWords = 2 + kMaxRank;

absl::Status SendSpec(Replica& replica, const Tensor& tensor, int to) {
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec,
                          ComponentOf(tensor, replica.local_rank())->spec());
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

absl::Status CheckTransfer(int from, int to, int size) {
  if (from >= 0 && from < size && to >= 0 && to < size) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("cannot send from rank ", from, " to rank ", to,
                   "; the ranks are 0 to ", size - 1));
}

absl::StatusOr<Tensor> TransferComponent(Replica& replica, const Tensor& tensor,
                                         int from, int to) {
  const auto components = ParallelTensor::From(tensor)->replicas();
  const int first_rank = replica.rank() - replica.local_rank();
  const auto is_local = [&](int rank) {
    return rank >= first_rank && rank - first_rank < std::ssize(components);
  };
  if (from != to && replica.rank() == to) {
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec,
                            is_local(from) ? components[from - first_rank]->spec()
                                           : ReceiveSpec(replica, from));
    return replica.Receive(spec, from);
  }
  if (from != to && replica.rank() == from) {
    if (!is_local(to)) PARDEV_RETURN_IF_ERROR(SendSpec(replica, tensor, to));
    PARDEV_RETURN_IF_ERROR(replica.Send(tensor, to));
  }
  return components[replica.local_rank()];
}

}  // namespace pardev::internal
