// Makes replicas with uneven or empty shards of a batch compute the gradient
// that one device would: each differentiates its ShareOfMean, and then
// AllReduceGradients adds up the results.

#ifndef PARDEV_TRAINING_GRADIENT_SYNC_H_
#define PARDEV_TRAINING_GRADIENT_SYNC_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/reduction.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// Returns the sum of this replica's `losses`, which are floats, divided by the
// number of losses on all replicas together. The shares add up to the mean. On
// a plain device it is the mean. Blocks as Executor::Execute does.
//
// The first form counts with a collective, and gives NaN if there is no loss
// anywhere. The second, whose `global_count` must be positive, waits for no
// one.
absl::StatusOr<Tensor> ShareOfMean(Executor& executor, const Tensor& losses);
absl::StatusOr<Tensor> ShareOfMean(Executor& executor, const Tensor& losses,
                                   int64_t global_count);

// Returns each variable's gradient, combined over the replicas. A gradient that
// is null on some replicas counts as zeros there; one that is null on all stays
// null. A collective: it blocks, and every replica passes the same variables in
// the same order. It changes none of its arguments.
absl::StatusOr<Tensors> AllReduceGradients(
    Replica& replica, absl::Span<const Tensor> variables,
    absl::Span<const Tensor> gradients, Reduction reduction = Reduction::kSum);

// The same on parallel tensors, in one launch.
absl::StatusOr<Tensors> AllReduceGradients(
    ParallelDevice& device, absl::Span<const Tensor> variables,
    absl::Span<const Tensor> gradients, Reduction reduction = Reduction::kSum,
    const CallOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_TRAINING_GRADIENT_SYNC_H_
