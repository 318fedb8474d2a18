#include "python/src/core/collective.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "device_thread/errors.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "parallel_device/operands.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::python {
namespace {

using internal::dlpack::ForeignArray;
using Kind = Collective::Kind;

// Whether the result has as many rows as the peers bring.
bool AsksForRows(Kind kind) {
  return kind == Kind::kAllGather || kind == Kind::kGather ||
         kind == Kind::kAllToAllUneven;
}

// For any other collective.
TensorSpec ResultSpec(const Replica& replica, Kind kind, TensorSpec input) {
  if ((kind == Kind::kReduceScatter || kind == Kind::kScatter) &&
      !input.shape.empty()) {
    input.shape[0] =
        ShardOf(input.shape[0], replica.rank(), replica.size()).size;
  }
  return input;
}

absl::StatusOr<Tensor> OnTensors(Replica& replica, const Collective& call,
                                 const Tensor& input) {
  switch (call.kind) {
    case Kind::kAllReduce:
      return replica.AllReduce(input, call.reduction);
    case Kind::kReduce:
      return replica.Reduce(input, call.reduction, call.root);
    case Kind::kBroadcast:
      return replica.Broadcast(input, call.root);
    case Kind::kAllGather:
      return replica.AllGather(input);
    case Kind::kReduceScatter:
      return replica.ReduceScatter(input, call.reduction);
    case Kind::kAllToAll:
      return replica.AllToAll(input);
    case Kind::kAllToAllUneven:
      return replica.AllToAllUneven(input, call.send_rows);
    case Kind::kGather:
      return replica.Gather(input, call.root);
    case Kind::kScatter:
      return replica.Scatter(input, call.root);
    case Kind::kSendReceive:
      return replica.SendReceive(input, call.to, call.source);
    case Kind::kReceive:
      return replica.Receive(call.received, call.source);
    case Kind::kKeep:
      break;
  }
  return input;
}

absl::Status OnBuffers(Communicator& peers, const Collective& call,
                       const void* input, void* output, const TensorSpec& spec,
                       absl::Span<const int64_t> rows) {
  switch (call.kind) {
    case Kind::kAllReduce:
      return peers.AllReduce(input, output, spec, call.reduction);
    case Kind::kReduce:
      PARDEV_RETURN_IF_ERROR(
          peers.Reduce(input, output, spec, call.reduction, call.root));
      if (peers.rank() == call.root) return absl::OkStatus();
      break;
    case Kind::kBroadcast:
      return peers.Broadcast(input, output, spec, call.root);
    case Kind::kAllGather:
      return peers.AllGather(input, output, spec, rows);
    case Kind::kReduceScatter:
      return peers.ReduceScatter(input, output, spec, call.reduction);
    case Kind::kAllToAll:
      return peers.AllToAll(input, output, spec);
    case Kind::kAllToAllUneven:
      return peers.AllToAllUneven(input, output, spec, call.send_rows, rows);
    case Kind::kGather:
      PARDEV_RETURN_IF_ERROR(
          peers.Gather(input, output, spec, call.root, rows));
      if (peers.rank() == call.root) return absl::OkStatus();
      break;
    case Kind::kScatter:
      return peers.Scatter(input, output, spec, call.root);
    case Kind::kSendReceive:
      return peers.SendReceive(input, spec, call.to, output, spec, call.source);
    case Kind::kReceive:
      return peers.Receive(output, spec, call.source);
    case Kind::kKeep:
      break;
  }
  const size_t bytes = *spec.ByteSize();
  if (output != input && bytes != 0) std::memcpy(output, input, bytes);
  return absl::OkStatus();
}

// Whether the collective can write straight to `out`.
bool IsDirect(const ForeignArray& out, Kind kind, const void* input,
              size_t input_bytes) {
  if (!out.IsDense()) return false;
  if (out.data() == input && out.byte_size() == input_bytes) {
    return kind != Kind::kSendReceive && kind != Kind::kAllToAllUneven;
  }
  return input == nullptr ||
         !internal::Overlap(input, input_bytes, out.data(), out.byte_size());
}

absl::StatusOr<Tensor> OnHost(Replica& replica, const Collective& call,
                              const Tensor& input, const ForeignArray* out) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  TensorSpec spec = call.received;
  const void* data = nullptr;
  if (input != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(spec, input->spec());
    data = input->data();
  }
  PARDEV_ASSIGN_OR_RETURN(const size_t bytes, spec.ByteSize());

  TensorSpec result = ResultSpec(replica, call.kind, spec);
  std::vector<int64_t> rows;
  if (AsksForRows(call.kind)) {
    PARDEV_ASSIGN_OR_RETURN(rows, call.kind == Kind::kAllToAllUneven ? peers->AllToAllRows(spec, call.send_rows) : peers->AllGatherRows(spec));
    if (call.kind != Kind::kGather || replica.rank() == call.root) {
      if (result.shape.empty()) result.shape.resize(1);
      result.shape[0] = std::reduce(rows.begin(), rows.end());
    }
  }

  if (out != nullptr) {
    PARDEV_RETURN_IF_ERROR(CheckFits(*out, result));
    if (IsDirect(*out, call.kind, data, bytes)) {
      PARDEV_RETURN_IF_ERROR(
          OnBuffers(*peers, call, data, out->data(), spec, rows));
      return Tensor();
    }
  }
  PARDEV_ASSIGN_OR_RETURN(Allocation output, replica.device().Allocate(result));
  PARDEV_RETURN_IF_ERROR(
      OnBuffers(*peers, call, data, output.data, spec, rows));
  return std::move(output.tensor);
}

// Which operands of a list share memory with another, as tied weights do. Their
// results go through a copy, so that every input is read before it is written.
std::vector<bool> FindAliases(const Batch& batch,
                              absl::Span<const pardev::Operand> operands) {
  struct Extent {
    uintptr_t begin;
    size_t size;
    size_t index;
  };
  std::vector<Extent> extents;
  for (size_t i = 0; i < batch.outs.size(); ++i) {
    const absl::Span<const std::byte> out = batch.outs[i].Extent();
    extents.push_back({reinterpret_cast<uintptr_t>(out.data()), out.size(), i});
    if (operands[i].input == out.data()) continue;
    extents.push_back({reinterpret_cast<uintptr_t>(operands[i].input),
                       batch.outs[i].byte_size(), i});
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  std::vector<bool> aliased(batch.outs.size());
  Extent furthest = {};
  for (const Extent& extent : extents) {
    const uintptr_t end = furthest.begin + furthest.size;
    if (extent.begin < end)
      aliased[extent.index] = aliased[furthest.index] = true;
    if (extent.begin + extent.size > end) furthest = extent;
  }
  return aliased;
}

absl::StatusOr<Tensors> OnList(Replica& replica, const Batch& batch) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  const size_t count = batch.inputs.size();
  std::deque<internal::Operands> memory;
  std::vector<pardev::Operand> operands;
  for (size_t i = 0; i < count; ++i) {
    internal::Operands& x = memory.emplace_back(replica, *peers);
    PARDEV_RETURN_IF_ERROR(x.SetInput(batch.inputs[i]));
    const std::string name = batch.names.empty() ? "" : batch.names[i];
    operands.push_back({x.input(), nullptr, x.spec(), name});
    if (batch.outs.empty() || batch.outs[i].spec() == x.spec()) continue;
    return internal::WithContext(
        CheckFits(batch.outs[i], x.spec()),
        name.empty() ? absl::StrCat("array ", i) : name);
  }
  std::vector<bool> direct(count);
  if (!batch.outs.empty() && replica.device().traits().host_memory) {
    const std::vector<bool> aliased = FindAliases(batch, operands);
    for (size_t i = 0; i < count; ++i)
      direct[i] = !aliased[i] && batch.outs[i].IsDense();
  }
  for (size_t i = 0; i < count; ++i) {
    PARDEV_ASSIGN_OR_RETURN(operands[i].output, direct[i] ? absl::StatusOr<void*>(batch.outs[i].data()) : memory[i].AllocateOutput(operands[i].spec));
  }
  PARDEV_RETURN_IF_ERROR(
      batch.call.kind == Kind::kBroadcast
          ? peers->BroadcastMany(operands, batch.call.root)
          : peers->AllReduceMany(operands, batch.call.reduction));
  Tensors results;
  for (size_t i = 0; i < count; ++i) {
    if (direct[i]) continue;
    PARDEV_ASSIGN_OR_RETURN(Tensor result, memory[i].TakeResult());
    if (batch.outs.empty()) {
      results.push_back(std::move(result));
    } else {
      PARDEV_RETURN_IF_ERROR(batch.outs[i].Assign(result));
    }
  }
  return results;
}

}  // namespace

absl::Status CheckFits(const ForeignArray& out, const TensorSpec& result) {
  if (out.spec() == result) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("out is ", out.spec().ToString(), ", but the result is ",
                   result.ToString()));
}

absl::Status CheckWritable(const ForeignArray& out, const Device& device) {
  const absl::Status status = out.CheckAssignableFrom(device);
  return status.ok() ? status : internal::WithContext(status, "out");
}

absl::StatusOr<Tensor> Perform(Replica& replica, const Collective& call,
                               const Tensor& input, const ForeignArray* out) {
  const bool on_host = replica.device().traits().host_memory;
  // Once this replica has joined, its peers write their `out`.
  if (!on_host && out != nullptr && input != nullptr &&
      !AsksForRows(call.kind)) {
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, input->spec());
    PARDEV_RETURN_IF_ERROR(
        CheckFits(*out, ResultSpec(replica, call.kind, spec)));
  }
  PARDEV_ASSIGN_OR_RETURN(Tensor result, on_host ? OnHost(replica, call, input, out) : OnTensors(replica, call, input));
  if (out == nullptr || result == nullptr) return result;
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, result->spec());
  PARDEV_RETURN_IF_ERROR(CheckFits(*out, spec));
  PARDEV_RETURN_IF_ERROR(out->Assign(result));
  return Tensor();
}

absl::StatusOr<Tensors> Perform(Replica& replica, const Batch& batch) {
  if (batch.is_list) return OnList(replica, batch);
  PARDEV_ASSIGN_OR_RETURN(Tensor result, Perform(replica, batch.call, batch.inputs[0], batch.outs.empty() ? nullptr : batch.outs.data()));
  return result == nullptr ? Tensors() : Tensors{std::move(result)};
}

}  // namespace pardev::python
