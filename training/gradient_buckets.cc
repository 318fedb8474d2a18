#include "training/gradient_buckets.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "gpu/device.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/bucket_layout.h"
#include "training/buffers.h"
#include "training/gradient_presence.h"
#include "training/op_names.h"
#include "training/running_statistics.h"

namespace pardev::internal {

GradientBuckets::GradientBuckets(Replica& replica, const BucketLayout& layout,
                                 bool scatter)
    : replica_(replica),
      layout_(layout),
      scatter_(scatter),
      buckets_(layout.buckets.size()),
      present_(layout.places.size()),
      completed_(layout.buckets.size()) {}

// The walk may have collectives of its own, so reductions can go between them
// only if every replica takes the same course.
absl::Status GradientBuckets::Begin(uint64_t course) {
  if (!last_tape_ || replica_.size() == 1 || buckets_.size() < 2) {
    return absl::OkStatus();
  }
  PARDEV_ASSIGN_OR_RETURN(const Communicator* peers, replica_.communicator());
  if (RunsOnGpus(*peers)) {
    PARDEV_ASSIGN_OR_RETURN(overlaps_, AllAgree(replica_, course));
  }
  return absl::OkStatus();
}

absl::Status GradientBuckets::Add(size_t source, const Op& op,
                                  absl::Span<const Tensor> inputs) {
  if (!present_[source]) {
    present_[source] = true;
    return WriteGradient(source, op, inputs);
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensor term, replica_.ExecuteOne(op, inputs));
  return WriteGradient(source, {op_names::kAssignAddVariableOp}, {term});
}

absl::Status GradientBuckets::Complete(size_t source) {
  if (!overlaps_) return absl::OkStatus();
  ++completed_[layout_.places[source].bucket];
  while (reduced_ < buckets_.size() &&
         completed_[reduced_] == layout_.buckets[reduced_].variables.size()) {
    PARDEV_RETURN_IF_ERROR(FillAbsent(reduced_));
    PARDEV_RETURN_IF_ERROR(ReduceAside(reduced_++));
  }
  return absl::OkStatus();
}

void GradientBuckets::Defer(absl::Span<const Blend> blends) {
  blends_.insert(blends_.end(), blends.begin(), blends.end());
}

absl::StatusOr<ReducedGradients> GradientBuckets::Finish(int64_t examples) && {
  if (!last_tape_) {
    // For peers that are at their last tape. It is the course of an empty walk.
    ExpectLastTape();
    PARDEV_RETURN_IF_ERROR(Begin(0));
    for (size_t i = 0; i < present_.size(); ++i) {
      PARDEV_RETURN_IF_ERROR(Complete(i));
    }
  }
  PARDEV_ASSIGN_OR_RETURN(
      GradientPresence presence,
      ReduceGradientPresence(replica_,
                             {present_, examples, std::ssize(blends_)}));
  for (; reduced_ < buckets_.size(); ++reduced_) {
    if (std::ranges::any_of(
            layout_.buckets[reduced_].variables,
            [&](size_t i) -> bool { return presence.present[i]; })) {
      PARDEV_RETURN_IF_ERROR(FillAbsent(reduced_));
      PARDEV_RETURN_IF_ERROR(Reduce(reduced_));
    }
  }
  return ReducedGradients{std::move(presence), std::move(buckets_),
                          std::move(blends_)};
}

absl::Status GradientBuckets::WriteGradient(size_t variable, const Op& op,
                                            absl::Span<const Tensor> inputs) {
  const BucketLayout::Place& place = layout_.places[variable];
  Tensor& bucket = buckets_[place.bucket];
  if (bucket == nullptr) {
    PARDEV_ASSIGN_OR_RETURN(bucket,
                            NewBuffer(replica_, place.spec.dtype,
                                      layout_.buckets[place.bucket].size));
  }
  absl::Status status =
      Write(replica_, bucket, place.offset, place.spec.shape, op, inputs)
          .status();
  if (status.ok()) return status;
  return WithContext(status, absl::StrCat("variable ", variable));
}

absl::Status GradientBuckets::FillAbsent(size_t bucket) {
  for (const size_t variable : layout_.buckets[bucket].variables) {
    if (present_[variable]) continue;
    const TensorSpec& spec = layout_.places[variable].spec;
    const Op zeros = {
        op_names::kFill,
        {{"dtype", spec.dtype}, {"shape", spec.shape}, {"value", 0}}};
    PARDEV_RETURN_IF_ERROR(WriteGradient(variable, zeros, {}));
  }
  return absl::OkStatus();
}

absl::Status GradientBuckets::Reduce(size_t bucket) {
  if (replica_.size() == 1) return absl::OkStatus();
  Tensor& flat = buckets_[bucket];
  if (!scatter_) return AllReduceBuffer(replica_, flat);
  // Not in place, so that the rest of the bucket is freed.
  PARDEV_ASSIGN_OR_RETURN(flat, replica_.ReduceScatter(flat));
  return absl::OkStatus();
}

// On the thread's other stream. The bucket's memory orders that stream after
// the kernels that filled it, and this one after the reduction once it is read.
absl::Status GradientBuckets::ReduceAside(size_t bucket) {
  const int gpu = *replica_.device().traits().cuda_device;
  PARDEV_RETURN_IF_ERROR(cuda::SwapCurrentStream(gpu));
  const absl::Cleanup swap_back = [gpu] {
    cuda::SwapCurrentStream(gpu).IgnoreError();
  };
  return Reduce(bucket);
}

}  // namespace pardev::internal
