#ifndef PARDEV_TRAINING_GRADIENT_BUCKETS_H_
#define PARDEV_TRAINING_GRADIENT_BUCKETS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/bucket_layout.h"
#include "training/gradient_presence.h"
#include "training/gradient_sink.h"
#include "training/running_statistics.h"

namespace pardev::internal {

// The sums of all replicas' gradients.
struct ReducedGradients {
  GradientPresence presence;
  // Each bucket, or if they were scattered this replica's shard of it. Possibly
  // null if none of its variables has a gradient; otherwise those are zeros.
  Tensors buckets;
  std::vector<Blend> blends;
};

// One replica's gradients for one step, from any number of tapes.
class GradientBuckets final : public GradientSink {
 public:
  // `replica` and `layout` must outlive it.
  GradientBuckets(Replica& replica, const BucketLayout& layout, bool scatter);

  // Says that the next tape is the last, so its buckets may be reduced as they
  // fill. Begin then becomes a collective.
  void ExpectLastTape() { last_tape_ = true; }

  absl::Status Begin(uint64_t course) override;
  absl::Status Add(size_t source, const Op& op,
                   absl::Span<const Tensor> inputs) override;
  absl::Status Complete(size_t source) override;
  void Defer(absl::Span<const Blend> blends) override;

  // Reduces what is left. A collective.
  absl::StatusOr<ReducedGradients> Finish(int64_t examples) &&;

 private:
  absl::Status WriteGradient(size_t variable, const Op& op,
                             absl::Span<const Tensor> inputs);
  absl::Status FillAbsent(size_t bucket);
  absl::Status Reduce(size_t bucket);
  absl::Status ReduceAside(size_t bucket);

  Replica& replica_;
  const BucketLayout& layout_;
  const bool scatter_;
  bool last_tape_ = false;
  bool overlaps_ = false;
  Tensors buckets_;
  std::vector<bool> present_;
  std::vector<Blend> blends_;
  // For each bucket, how many of its variables the last tape has completed.
  std::vector<size_t> completed_;
  // All replicas reduce the buckets in order. This many have been.
  size_t reduced_ = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_GRADIENT_BUCKETS_H_
