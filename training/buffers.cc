#include "training/buffers.h"

#include <any>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/op_names.h"

namespace pardev::internal {
namespace {

using InPlaceCall = absl::FunctionRef<absl::Status(
    Communicator& peers, std::byte* data, const TensorSpec& spec)>;

absl::Status CallInPlace(Replica& replica, Tensor& buffer, InPlaceCall call) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, buffer->spec());
  if (RunsOnGpus(*peers) || replica.device().traits().host_memory) {
    // It is null if the work that wrote it has failed, and a read says how.
    if (const void* data = buffer->data()) {
      return call(*peers, static_cast<std::byte*>(const_cast<void*>(data)),
                  spec);
    }
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes copy, HostBytes::CopyOf(*buffer));
  PARDEV_RETURN_IF_ERROR(call(*peers, copy.bytes().data(), spec));
  PARDEV_ASSIGN_OR_RETURN(buffer,
                          replica.device().CopyFromHost(spec, copy.bytes()));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensor> NewBuffer(Executor& executor, DType dtype,
                                 int64_t size) {
  return executor.ExecuteOne(
      {op_names::kEmpty, {{"dtype", dtype}, {"shape", Shape{size}}}}, {});
}

absl::StatusOr<Tensor> Slice(Executor& executor, const Tensor& x,
                             int64_t offset, Shape shape) {
  return executor.ExecuteOne(
      {op_names::kSlice, {{"offset", offset}, {"shape", std::move(shape)}}},
      {x});
}

absl::StatusOr<Tensors> Write(Executor& executor, const Tensor& buffer,
                              int64_t offset, Shape shape, const Op& op,
                              absl::Span<const Tensor> inputs) {
  Op write = {op_names::kWrite,
              {{"offset", offset}, {"shape", std::move(shape)}}};
  write.attributes.Set("op", std::any(op));
  absl::InlinedVector<Tensor, 6> all = {buffer};
  all.insert(all.end(), inputs.begin(), inputs.end());
  return executor.Execute(write, all);
}

bool RunsOnGpus(const Communicator& peers) {
  return peers.backend() == BackendName(BackendKind::kCuda) ||
         peers.backend() == BackendName(BackendKind::kNccl);
}

absl::Status AllReduceBuffer(Replica& replica, Tensor& buffer) {
  return CallInPlace(
      replica, buffer,
      [](Communicator& peers, std::byte* data, const TensorSpec& spec) {
        return peers.AllReduce(data, data, spec);
      });
}

absl::Status AllGatherBuffer(Replica& replica, Tensor& buffer) {
  return CallInPlace(
      replica, buffer,
      [](Communicator& peers, std::byte* data, const TensorSpec& spec) {
        std::vector<int64_t> sizes(peers.size());
        for (int rank = 0; rank < peers.size(); ++rank) {
          sizes[rank] = ShardOf(spec.shape[0], rank, peers.size()).size;
        }
        const Shard own = ShardOf(spec.shape[0], peers.rank(), peers.size());
        return peers.AllGather(data + (own.begin * ElementSize(spec.dtype)),
                               data, {spec.dtype, {own.size}}, sizes);
      });
}

}  // namespace pardev::internal
