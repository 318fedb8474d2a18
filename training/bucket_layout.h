#ifndef PARDEV_TRAINING_BUCKET_LAYOUT_H_
#define PARDEV_TRAINING_BUCKET_LAYOUT_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// Where each variable lies in the flat buckets.
struct BucketLayout {
  struct Bucket {
    DType dtype;
    int64_t size = 0;
    std::vector<size_t> variables;
  };

  struct Place {
    TensorSpec spec;
    int64_t size = 0;
    size_t bucket = 0;
    int64_t offset = 0;
  };

  // The part of a variable within one replica's shard of its bucket.
  struct Piece {
    int64_t size;
    int64_t offset_in_variable;
    int64_t offset_in_shard;
  };

  // The buckets take the last variables first, as a backward pass does.
  // UNIMPLEMENTED if a variable's shape differs between the replicas.
  static absl::StatusOr<BucketLayout> Create(absl::Span<const Tensor> values,
                                             size_t bucket_bytes);

  Shard ShardFor(size_t bucket, const Replica& replica) const {
    return ShardOf(buckets[bucket].size, replica.rank(), replica.size());
  }
  Piece PieceFor(size_t variable, const Replica& replica) const;

  std::vector<Bucket> buckets;
  std::vector<Place> places;
};

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_BUCKET_LAYOUT_H_
