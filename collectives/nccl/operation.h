// One call of NCCL, as data that another thread can issue.

#ifndef PARDEV_COLLECTIVES_NCCL_OPERATION_H_
#define PARDEV_COLLECTIVES_NCCL_OPERATION_H_

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/nccl_factory.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal::nccl {

struct Operation {
  CallKind kind;  // One that NCCL has: no barrier or all-to-all.
  const void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;  // As NCCL counts for this kind.
  int peer = 0;      // The root, or the other end.
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t reduction = ncclSum;
};

inline Operation Send(const void* input, size_t bytes, int to) {
  return {CallKind::kSend, input, nullptr, bytes, to};
}

inline Operation Receive(void* output, size_t bytes, int from) {
  return {CallKind::kReceive, nullptr, output, bytes, from};
}

// Those sides of a transfer that move data. Either call may be null.
inline absl::InlinedVector<Operation, 2> TransferOperations(
    const Call* send, const Call* receive) {
  absl::InlinedVector<Operation, 2> operations;
  if (send != nullptr && MovesData(*send)) {
    operations.push_back(Send(send->input, send->bytes, send->peer));
  }
  if (receive != nullptr && MovesData(*receive)) {
    operations.push_back(
        Receive(receive->output, receive->bytes, receive->peer));
  }
  return operations;
}

// What NCCL may have to connect for an operation: a pair of ranks, or an
// algorithm, which it picks by the kind, the arithmetic and the rough size.
uint64_t RouteOf(const Operation& operation);

// Issues the operations as one group. The result may be ncclInProgress.
ncclResult_t Issue(const Library& library,
                   absl::Span<const Operation> operations,
                   ncclComm_t communicator, cudaStream_t stream);

struct NativeReduction {
  ncclDataType_t type;
  ncclRedOp_t reduction;
  bool then_divide = false;  // By the number of ranks, with our kernel.
};

// How NCCL computes a reduction over `size` ranks, if `arithmetic` lets it.
std::optional<NativeReduction> FindNativeReduction(DType dtype,
                                                   Reduction reduction,
                                                   NcclArithmetic arithmetic,
                                                   int size);

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_OPERATION_H_
