// Flat tensors that their one owner fills, part by part, before sharing them.

#ifndef PARDEV_TRAINING_BUFFERS_H_
#define PARDEV_TRAINING_BUFFERS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// An uninitialized flat tensor.
absl::StatusOr<Tensor> NewBuffer(Executor& executor, DType dtype, int64_t size);

// A view of the elements of `x` from `offset` on.
absl::StatusOr<Tensor> Slice(Executor& executor, const Tensor& x,
                             int64_t offset, Shape shape);

// Runs `op` with its first output, of `shape`, at `offset` in `buffer`, which
// nothing else may hold yet. Returns its other outputs.
absl::StatusOr<Tensors> Write(Executor& executor, const Tensor& buffer,
                              int64_t offset, Shape shape, const Op& op,
                              absl::Span<const Tensor> inputs);

// Whether the back end works in the GPUs' memory, on their streams.
bool RunsOnGpus(const Communicator& peers);

// Collectives in place. They replace `buffer` only if the back end cannot reach
// its memory. For the gather, each replica has filled its own ShardOf it.
absl::Status AllReduceBuffer(Replica& replica, Tensor& buffer);
absl::Status AllGatherBuffer(Replica& replica, Tensor& buffer);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_BUFFERS_H_
