// Communicator's calls that take several tensors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "collectives/blocks.h"
#include "collectives/call.h"
#include "collectives/endpoint.h"
#include "device_thread/errors.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace {

// Packing a larger tensor would cost more than a call of its own.
constexpr size_t kMaxPackedTensorBytes = 16 << 10;
constexpr size_t kMaxPackBytes = 256 << 10;

// FNV-1a. The hashes of Abseil may differ between processes.
int64_t HashOf(const Operand& operand) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&hash](uint64_t word) {
    hash = (hash ^ word) * 0x100000001B3;
  };
  add(static_cast<uint64_t>(operand.spec.dtype));
  add(operand.spec.shape.size());
  for (const int64_t dimension : operand.spec.shape) add(dimension);
  for (const char letter : operand.name) add(letter);
  return static_cast<int64_t>(hash);
}

std::string DescribeOperand(absl::Span<const Operand> operands, size_t index) {
  const std::string& name = operands[index].name;
  return absl::StrCat("tensor ", index, name.empty() ? "" : " (", name,
                      name.empty() ? "" : ")");
}

// Refuses a bad operand before any is written, and compares the lists.
absl::Status CheckList(internal::Endpoint& endpoint, internal::Signature each,
                       absl::Span<const Operand> operands) {
  std::vector<int64_t> hashes;
  for (const Operand& operand : operands) {
    each.dtype = operand.spec.dtype;
    each.shape = operand.spec.shape;
    internal::Call call = {each, static_cast<const std::byte*>(operand.input),
                           static_cast<std::byte*>(operand.output)};
    const absl::Status status =
        CheckCall(call, endpoint.global_rank(), endpoint.group().global_size());
    if (!status.ok()) {
      return endpoint.Refuse(
          call, internal::WithContext(
                    status, DescribeOperand(operands, hashes.size())));
    }
    hashes.push_back(HashOf(operand));
  }
  const int64_t length = std::ssize(operands);
  internal::Call list = {{.kind = internal::CallKind::kList,
                          .shape = {&length, 1},
                          .details = hashes}};
  PARDEV_RETURN_IF_ERROR(endpoint.Collective(list));
  if (!endpoint.shares_details()) return absl::OkStatus();
  const internal::CallContext context = endpoint.context();
  for (int rank = 0; rank < context.global_size(); ++rank) {
    const size_t index =
        std::ranges::mismatch(hashes, context.DetailsOf(rank)).in1 -
        hashes.begin();
    if (index == hashes.size()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the ranks disagree on ", DescribeOperand(operands, index),
        " of a list: ", endpoint.group().rank_table().Label(endpoint.rank()),
        " has ", operands[index].spec.ToString(), ", but rank ", rank,
        " has another dtype, shape or name; pass the same tensors, in the same "
        "order, on every rank"));
  }
  return absl::OkStatus();
}

size_t BytesIn(const Operand& operand) { return *operand.spec.ByteSize(); }

// How many of the first operands travel as one.
size_t CountPacked(absl::Span<const Operand> operands) {
  size_t count = 0;
  for (size_t bytes = 0; count < operands.size() && bytes < kMaxPackBytes;
       ++count) {
    const Operand& operand = operands[count];
    if (operand.spec.dtype != operands[0].spec.dtype ||
        BytesIn(operand) > kMaxPackedTensorBytes)
      break;
    bytes += BytesIn(operand);
  }
  return std::max<size_t>(count, 1);
}

using Collective =
    absl::FunctionRef<absl::Status(const void*, void*, const TensorSpec&)>;

absl::Status RunPacked(absl::Span<const Operand> operands, bool has_input,
                       bool keeps_input, Collective collective) {
  size_t bytes = 0;
  for (const Operand& operand : operands) bytes += BytesIn(operand);
  const auto pack = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::byte* place = pack.get();
  for (size_t i = 0; has_input && i < operands.size();
       place += BytesIn(operands[i++])) {
    internal::CopyBytes(place, static_cast<const std::byte*>(operands[i].input),
                        BytesIn(operands[i]));
  }
  const DType dtype = operands[0].spec.dtype;
  PARDEV_RETURN_IF_ERROR(
      collective(pack.get(), pack.get(),
                 {dtype, {static_cast<int64_t>(bytes / ElementSize(dtype))}}));
  place = pack.get();
  for (const Operand& operand : operands) {
    // A broadcast's root that works in place writes nothing.
    if (operand.output != operand.input || !keeps_input) {
      internal::CopyBytes(static_cast<std::byte*>(operand.output), place,
                          BytesIn(operand));
    }
    place += BytesIn(operand);
  }
  return absl::OkStatus();
}

absl::Status RunList(internal::Endpoint& endpoint, const internal::Call& each,
                     absl::Span<const Operand> operands,
                     Collective collective) {
  const absl::Status status = internal::CatchExceptions([&] {
    PARDEV_RETURN_IF_ERROR(CheckList(endpoint, each, operands));
    const bool has_input = Gives(each, endpoint.global_rank());
    const bool keeps_input = has_input && !Reduces(each.kind);
    while (!operands.empty()) {
      const size_t count =
          endpoint.backend().uses_gpu_memory() ? 1 : CountPacked(operands);
      PARDEV_RETURN_IF_ERROR(
          count == 1 ? collective(operands[0].input, operands[0].output,
                                  operands[0].spec)
                     : RunPacked(operands.first(count), has_input, keeps_input,
                                 collective));
      operands.remove_prefix(count);
    }
    return absl::OkStatus();
  });
  return status.ok() ? status : endpoint.group().Abort(status);
}

}  // namespace

absl::Status Communicator::AllReduceMany(absl::Span<const Operand> operands,
                                         Reduction reduction) {
  return RunList(
      *endpoint_,
      {{.kind = internal::CallKind::kAllReduce, .reduction = reduction}},
      operands, [&](const void* input, void* output, const TensorSpec& spec) {
        return AllReduce(input, output, spec, reduction);
      });
}

absl::Status Communicator::BroadcastMany(absl::Span<const Operand> operands,
                                         int root) {
  return RunList(
      *endpoint_, {{.kind = internal::CallKind::kBroadcast, .peer = root}},
      operands, [&](const void* input, void* output, const TensorSpec& spec) {
        return Broadcast(input, output, spec, root);
      });
}

}  // namespace pardev
