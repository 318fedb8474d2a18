// Which bytes go from which rank to which. Ranks count all processes.

#ifndef PARDEV_COLLECTIVES_BLOCKS_H_
#define PARDEV_COLLECTIVES_BLOCKS_H_

#include <cstddef>
#include <cstring>

#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"

namespace pardev::internal {

// Whether each rank gets a different part of an input, rather than all of it.
constexpr bool SplitsInput(CallKind kind) {
  return kind == CallKind::kReduceScatter || kind == CallKind::kScatter ||
         kind == CallKind::kAllToAll || kind == CallKind::kAllToAllUneven;
}

// Whether `rank` has an input, and an output.
inline bool Gives(const Call& call, int rank) {
  return rank == call.peer ||
         (call.kind != CallKind::kBroadcast && call.kind != CallKind::kScatter);
}
inline bool Gets(const Call& call, int rank) {
  return rank == call.peer ||
         (call.kind != CallKind::kReduce && call.kind != CallKind::kGather);
}

// The bytes of the input of `from` that `to` needs, if it Gets any; and where
// they go in its output.
ByteRange InputBlock(const Call& call, const CallContext& context, int from,
                     int to);
ByteRange OutputBlock(const Call& call, const CallContext& context, int from,
                      int to);

// Does nothing for a copy onto itself, or of no bytes.
inline void CopyBytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

// Computes the `output` of `rank`, which may be null, from the whole inputs of
// all ranks in host memory. Changes the pointers in `inputs`.
void ComputeOutput(const Call& call, const CallContext& context, int rank,
                   absl::Span<const std::byte*> inputs, std::byte* output,
                   bool bypass_cache = false);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_BLOCKS_H_
