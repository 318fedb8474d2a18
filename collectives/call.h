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
};

// "all_reduce" and so on.
absl::string_view CallKindName(CallKind kind);

constexpr bool Reduces(CallKind kind) {
  return kind <= CallKind::kReduceScatter;
}

// The part of a call that the ranks compare. It does not own `shape`.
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
  // In an all-gather, where this rank expects its rows, and how many in all.
  int64_t first_row = 0;
  int64_t total_rows = 0;
};

struct Call : Signature {
  const std::byte* input = nullptr;  // Null if this rank has none.
  std::byte* output = nullptr;       // Likewise.
  // Set by CheckCall.
  size_t bytes = 0;      // Of the signature's whole shape.
  size_t row_bytes = 0;  // Of one row.
};

// Whether a checked call has bytes to move. The same on ranks that agree on it.
bool MovesData(const Call& call);

bool Overlap(const void* first, size_t first_bytes, const void* second,
             size_t second_bytes);

// Checks all that one rank can check alone, and completes `call`.
absl::Status CheckCall(Call& call, int rank, int size);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_CALL_H_
