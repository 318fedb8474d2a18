#include "collectives/call.h"

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// The bytes that one rank reads and writes.
struct Footprint {
  size_t input_bytes = 0;
  size_t output_bytes = 0;
  // Output minus input, if the call may be in place.
  std::optional<ptrdiff_t> in_place_offset = 0;
};

Footprint FootprintOf(const Call& call, int rank, int size) {
  const size_t root_bytes = rank == call.peer ? call.bytes : 0;
  const auto row_bytes = static_cast<ptrdiff_t>(call.row_bytes);
  switch (call.kind) {
    case CallKind::kAllReduce:
    case CallKind::kAllToAll:
      return {call.bytes, call.bytes};
    case CallKind::kReduce:
      return {call.bytes, root_bytes};
    case CallKind::kBroadcast:
      return {root_bytes, call.bytes};
    case CallKind::kReduceScatter:
    case CallKind::kScatter: {
      const Shard shard = ShardOf(call.rows(), rank, size);
      return {call.kind == CallKind::kScatter ? root_bytes : call.bytes,
              shard.size * call.row_bytes, shard.begin * row_bytes};
    }
    case CallKind::kAllGather:
    case CallKind::kGather: {
      const bool gets = call.kind == CallKind::kAllGather || rank == call.peer;
      return {call.bytes, gets ? call.total_rows * call.row_bytes : 0,
              -call.first_row * row_bytes};
    }
    case CallKind::kAllToAllUneven:
      return {call.bytes, call.details.back() * call.row_bytes, std::nullopt};
    case CallKind::kSend:
      return {call.bytes, 0};
    case CallKind::kReceive:
      return {0, call.bytes};
    default:
      return {};
  }
}

bool SplitsRows(CallKind kind) {
  return kind == CallKind::kReduceScatter || kind == CallKind::kScatter ||
         kind == CallKind::kAllToAll || kind == CallKind::kAllToAllUneven ||
         kind == CallKind::kAllToAllRows;
}

absl::Status CheckShape(Call& call, int size) {
  if (!HasBytes(call.dtype)) return TensorSpec{call.dtype}.ByteSize().status();
  PARDEV_ASSIGN_OR_RETURN(const int64_t count, ElementCount(call.shape));
  int64_t row_count = 1;
  for (size_t i = 1; i < call.shape.size(); ++i) row_count *= call.shape[i];
  call.bytes = count * ElementSize(call.dtype);
  call.row_bytes = row_count * ElementSize(call.dtype);

  if (Gathers(call.kind)) {
    return ElementCount({call.total_rows, row_count}).status();
  }
  if (call.kind == CallKind::kAllToAllUneven) {
    PARDEV_RETURN_IF_ERROR(
        ElementCount({call.details.back(), row_count}).status());
  }
  if (call.shape.empty() && SplitsRows(call.kind)) {
    return absl::InvalidArgumentError(
        "a scalar has no rows to split; reshape it");
  }
  if (call.kind == CallKind::kAllToAll && call.rows() % size != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        call.rows(), " rows do not split evenly over ", size,
        " ranks; pad the first dimension, or give each rank's rows"));
  }
  return absl::OkStatus();
}

bool IsUsable(const void* pointer, size_t bytes, size_t alignment) {
  return bytes == 0 ||
         (pointer != nullptr &&
          (reinterpret_cast<uintptr_t>(pointer) & (alignment - 1)) == 0);
}

absl::Status PointerError(absl::string_view role, const void* pointer,
                          size_t alignment) {
  if (pointer == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("the ", role, " is null"));
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the ", role, " is not aligned to its elements' ", alignment, " bytes"));
}

}  // namespace

absl::string_view CallKindName(CallKind kind) {
  static constexpr absl::string_view kNames[] = {"all_reduce",
                                                 "reduce",
                                                 "reduce_scatter",
                                                 "broadcast",
                                                 "all_gather",
                                                 "all_gather_rows",
                                                 "all_to_all",
                                                 "barrier",
                                                 "send",
                                                 "receive",
                                                 "gather",
                                                 "scatter",
                                                 "all_to_all_uneven",
                                                 "all_to_all_rows",
                                                 "list",
                                                 "split"};
  const auto index = static_cast<size_t>(kind);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

std::string Signature::ToString() const {
  std::string text = absl::StrCat(CallKindName(kind), "(");
  if (kind == CallKind::kList) {
    absl::StrAppend(&text, rows(), rows() == 1 ? " tensor" : " tensors");
  } else if (kind != CallKind::kBarrier && kind != CallKind::kSplit) {
    absl::StrAppend(&text, DTypeName(dtype), ShapeString(shape));
  }

  if (Reduces(kind)) absl::StrAppend(&text, ", ", ReductionName(reduction));
  if (kind == CallKind::kReduce || kind == CallKind::kBroadcast ||
      kind == CallKind::kGather || kind == CallKind::kScatter) {
    absl::StrAppend(&text, ", root ", peer);
  }
  if (kind == CallKind::kSend) absl::StrAppend(&text, ", to rank ", peer);
  if (kind == CallKind::kReceive) {
    absl::StrAppend(
        &text, ", from ",
        peer == kAnySource ? "any rank" : absl::StrCat("rank ", peer));
  }
  if (tag > 0) absl::StrAppend(&text, ", tag ", tag);
  return text + ")";
}

bool Overlap(const void* first, size_t first_bytes, const void* second,
             size_t second_bytes) {
  const auto a = reinterpret_cast<uintptr_t>(first);
  const auto b = reinterpret_cast<uintptr_t>(second);
  return first_bytes != 0 && second_bytes != 0 && a < b + second_bytes &&
         b < a + first_bytes;
}

absl::Status CheckCall(Call& call, int rank, int size) {
  const bool from_any =
      call.kind == CallKind::kReceive && call.peer == kAnySource;
  if ((call.peer < 0 && !from_any) || call.peer >= size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no rank ", call.peer, "; the ranks are 0 to ", size - 1));
  }
  PARDEV_RETURN_IF_ERROR(CheckShape(call, size));
  if (Reduces(call.kind)) {
    PARDEV_RETURN_IF_ERROR(CheckReduction(call.reduction, call.dtype));
  }
  const Footprint footprint = FootprintOf(call, rank, size);
  const size_t alignment = ElementSize(RealType(call.dtype));
  if (!IsUsable(call.input, footprint.input_bytes, alignment))
    return PointerError("input", call.input, alignment);
  if (!IsUsable(call.output, footprint.output_bytes, alignment))
    return PointerError("output", call.output, alignment);

  if (Overlap(call.input, footprint.input_bytes, call.output,
              footprint.output_bytes) &&
      call.output - call.input != footprint.in_place_offset) {
    return absl::InvalidArgumentError(
        "the input and the output overlap, but not as an in-place call's do; "
        "use separate buffers");
  }
  if (footprint.input_bytes == 0) call.input = nullptr;
  if (footprint.output_bytes == 0) call.output = nullptr;
  return absl::OkStatus();
}

}  // namespace pardev::internal
