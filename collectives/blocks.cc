#include "collectives/blocks.h"

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {
namespace {

ByteRange BytesOfRows(const Call& call, Shard rows) {
  return {rows.begin * call.row_bytes, rows.size * call.row_bytes};
}

Shard RowsBetween(absl::Span<const int64_t> offsets, int index) {
  return {offsets[index], offsets[index + 1] - offsets[index]};
}

}  // namespace

ByteRange InputBlock(const Call& call, const CallContext& context, int from,
                     int to) {
  if (!Gives(call, from)) return {0, 0};
  if (Gathers(call.kind))
    return {0, context.RowsOf(from).size * call.row_bytes};
  if (call.kind == CallKind::kAllToAllUneven) {
    return BytesOfRows(call, RowsBetween(context.DetailsOf(from), to));
  }
  if (!SplitsInput(call.kind)) return {0, call.bytes};
  return BytesOfRows(call, ShardOf(call.rows(), to, context.global_size()));
}

ByteRange OutputBlock(const Call& call, const CallContext& context, int from,
                      int to) {
  const int size = context.global_size();
  if (Gathers(call.kind)) return BytesOfRows(call, context.RowsOf(from));
  if (call.kind == CallKind::kAllToAllUneven) {
    return BytesOfRows(call,
                       RowsBetween(context.DetailsOf(to), size + 1 + from));
  }
  if (call.kind == CallKind::kAllToAll) {
    return BytesOfRows(call, ShardOf(call.rows(), from, size));
  }
  return {0, InputBlock(call, context, from, to).size};
}

void ComputeOutput(const Call& call, const CallContext& context, int rank,
                   absl::Span<const std::byte*> inputs, std::byte* output,
                   bool bypass_cache) {
  if (output == nullptr) return;
  if (Reduces(call.kind)) {
    ByteRange block = {0, call.bytes};
    if (call.kind == CallKind::kReduceScatter) {
      block = InputBlock(call, context, rank, rank);
      for (const std::byte*& input : inputs) input += block.begin;
    }
    ReduceElements({.dtype = call.dtype,
                    .reduction = call.reduction,
                    .inputs = inputs,
                    .outputs = {&output, 1},
                    .count = block.size / ElementSize(call.dtype),
                    .bypass_cache = bypass_cache});
    return;
  }
  for (int from = 0; from < context.global_size(); ++from) {
    const ByteRange block = InputBlock(call, context, from, rank);
    if (block.size == 0) continue;
    CopyBytes(output + OutputBlock(call, context, from, rank).begin,
              inputs[from] + block.begin, block.size);
  }
}

}  // namespace pardev::internal
