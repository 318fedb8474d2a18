// One rank's arguments to one call of a Communicator.

#ifndef PARDEV_COLLECTIVES_CALL_H_
#define PARDEV_COLLECTIVES_CALL_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal {

enum class CallKind : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kAllGatherRows,
  kAllToAll,
  kBarrier,
  kSend,
  kReceive,
  kGather,
  kScatter,
  kAllToAllUneven,
  kAllToAllRows,
  kList,  // Compares the tensors of a call that takes several.
  kSplit,
};

// "all_reduce" and so on.
absl::string_view CallKindName(CallKind kind);

constexpr bool Reduces(CallKind kind) {
  return kind <= CallKind::kReduceScatter;
}

constexpr bool Gathers(CallKind kind) {
  return kind == CallKind::kAllGather || kind == CallKind::kGather;
}

constexpr bool HasDetails(CallKind kind) {
  return kind >= CallKind::kAllToAllUneven;
}

// Whether the signature, and nothing else, says all that a rank expects.
constexpr bool IsSameOnAllRanks(CallKind kind) {
  return !Gathers(kind) && kind != CallKind::kAllGatherRows &&
         !HasDetails(kind);
}

// The tag of transfers that make up a collective. A user's is not negative.
inline constexpr int kCollectiveTag = -1;

// The part of a call that the ranks compare. It owns no span.
struct Signature {
  // A scalar counts as one row.
  int64_t rows() const { return shape.empty() ? 1 : shape[0]; }

  // "all_reduce(float32[2, 3], sum)".
  std::string ToString() const;

  CallKind kind;
  DType dtype = DType::kUint8;
  Reduction reduction = Reduction::kSum;
  int peer = 0;  // The root, or the other end of a transfer.
  absl::Span<const int64_t> shape;
  // In a gather, where this rank expects its rows, and how many in all.
  int64_t first_row = 0;
  int64_t total_rows = 0;
  // Numbers that may differ from rank to rank, and that all get to see:
  //   kAllToAllUneven  The row of the input at which each rank's block begins,
  //                    and the end; then the same for the output.
  //   kAllToAllRows    The first half of that.
  //   kList            A hash of each tensor's dtype, shape and name.
  //   kSplit           The color and the key.
  absl::Span<const int64_t> details;
  int tag = 0;  // Of a transfer.
};

struct Call : Signature {
  const std::byte* input = nullptr;  // Null if this rank has none.
  std::byte* output = nullptr;       // Likewise.
  // Set by CheckCall.
  size_t bytes = 0;      // Of the signature's whole shape.
  size_t row_bytes = 0;  // Of one row.
};

// Whether a checked call has bytes to move. The same on ranks that agree on it.
inline bool MovesData(const Call& call) {
  switch (call.kind) {
    case CallKind::kBarrier:
    case CallKind::kAllGatherRows:
    case CallKind::kAllToAllRows:
    case CallKind::kList:
    case CallKind::kSplit:
      return false;
    case CallKind::kAllToAllUneven:
      return call.row_bytes != 0;
    case CallKind::kAllGather:
    case CallKind::kGather:
      return call.total_rows != 0 && call.row_bytes != 0;
    default:
      return call.bytes != 0;
  }
}

bool Overlap(const void* first, size_t first_bytes, const void* second,
             size_t second_bytes);

// Checks all that one rank can check alone, and completes `call`.
absl::Status CheckCall(Call& call, int rank, int size);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_CALL_H_
