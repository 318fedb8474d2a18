#include "collectives/nccl/operation.h"

#include <nccl.h>

#include <bit>
#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/nccl_factory.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal::nccl {
namespace {

ncclResult_t IssueOne(const Library& nccl, const Operation& op, ncclComm_t comm,
                      cudaStream_t stream) {
  switch (op.kind) {
    case CallKind::kAllReduce:
      return nccl.all_reduce(op.input, op.output, op.count, op.type,
                             op.reduction, comm, stream);
    case CallKind::kReduce:
      return nccl.reduce(op.input, op.output, op.count, op.type, op.reduction,
                         op.peer, comm, stream);
    case CallKind::kReduceScatter:
      return nccl.reduce_scatter(op.input, op.output, op.count, op.type,
                                 op.reduction, comm, stream);
    case CallKind::kBroadcast:
      return nccl.broadcast(op.input, op.output, op.count, op.type, op.peer,
                            comm, stream);
    case CallKind::kAllGather:
      return nccl.all_gather(op.input, op.output, op.count, op.type, comm,
                             stream);
    case CallKind::kSend:
      return nccl.send(op.input, op.count, op.type, op.peer, comm, stream);
    case CallKind::kReceive:
      return nccl.receive(op.output, op.count, op.type, op.peer, comm, stream);
    default:
      return ncclInvalidArgument;
  }
}

std::optional<ncclDataType_t> NativeType(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return ncclInt8;
    case DType::kUint8:
      return ncclUint8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kUint32:
      return ncclUint32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUint64:
      return ncclUint64;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    default:
      return std::nullopt;
  }
}

}  // namespace

uint64_t RouteOf(const Operation& operation) {
  const bool is_transfer =
      operation.kind == CallKind::kSend || operation.kind == CallKind::kReceive;
  const uint64_t detail =
      is_transfer ? operation.peer : std::bit_width(operation.count);
  return detail << 24 | static_cast<uint64_t>(operation.kind) << 16 |
         static_cast<uint64_t>(operation.type) << 8 | operation.reduction;
}

ncclResult_t Issue(const Library& library,
                   absl::Span<const Operation> operations,
                   ncclComm_t communicator, cudaStream_t stream) {
  if (operations.size() == 1) {
    return IssueOne(library, operations[0], communicator, stream);
  }
  const ncclResult_t started = library.group_start();
  if (started != ncclSuccess) return started;
  for (const Operation& operation : operations) {
    const ncclResult_t result =
        IssueOne(library, operation, communicator, stream);
    if (result != ncclSuccess && result != ncclInProgress) {
      library.group_end();
      return result;
    }
  }
  return library.group_end();
}

std::optional<NativeReduction> FindNativeReduction(DType dtype,
                                                   Reduction reduction,
                                                   NcclArithmetic arithmetic,
                                                   int size) {
  if (dtype == DType::kBool) {
    if (reduction == Reduction::kXor) return std::nullopt;
    const bool any = reduction == Reduction::kSum ||
                     reduction == Reduction::kMax ||
                     reduction == Reduction::kOr;
    return NativeReduction{ncclUint8, any ? ncclMax : ncclMin};
  }
  const std::optional<ncclDataType_t> type = NativeType(dtype);
  if (!type) return std::nullopt;

  const bool always = arithmetic == NcclArithmetic::kNative;
  // NCCL's min and max drop NaN.
  const bool compares = always || !IsFloat(dtype);
  // It rounds a 16-bit float at every hop, and combines in an order of its own.
  const bool wide_float = arithmetic == NcclArithmetic::kWithinRules &&
                          IsFloat(dtype) && ElementSize(dtype) >= 4;
  if (reduction == Reduction::kMean) {
    // ncclAvg wraps integers, and scales each float before it sums. On one rank
    // some releases lose its tail.
    if (always) return NativeReduction{*type, size == 1 ? ncclSum : ncclAvg};
    if (wide_float) return NativeReduction{*type, ncclSum, size > 1};
  } else if (reduction == Reduction::kSum && (compares || wide_float)) {
    return NativeReduction{*type, ncclSum};
  } else if (reduction == Reduction::kProd && (compares || wide_float)) {
    return NativeReduction{*type, ncclProd};
  } else if (reduction == Reduction::kMin && compares) {
    return NativeReduction{*type, ncclMin};
  } else if (reduction == Reduction::kMax && compares) {
    return NativeReduction{*type, ncclMax};
  }
  return std::nullopt;
}

}  // namespace pardev::internal::nccl
