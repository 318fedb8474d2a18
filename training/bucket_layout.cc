#include "training/bucket_layout.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

absl::StatusOr<BucketLayout> BucketLayout::Create(
    absl::Span<const Tensor> values, size_t bucket_bytes) {
  BucketLayout layout;
  layout.places.resize(values.size());
  std::map<DType, size_t> open_buckets;
  for (size_t i = values.size(); i-- > 0;) {
    const DType dtype = values[i]->dtype();
    const Shape shape = values[i]->shape().value_or(Shape{-1});
    const absl::StatusOr<int64_t> size = ElementCount(shape);
    if (!size.ok()) {
      return absl::UnimplementedError(absl::StrCat(
          "variable ", i, " must have the same shape on every replica"));
    }
    auto [open, is_first] = open_buckets.try_emplace(dtype);
    if (is_first ||
        (layout.buckets[open->second].size + *size) * ElementSize(dtype) >
            bucket_bytes) {
      open->second = layout.buckets.size();
      layout.buckets.push_back({dtype});
    }
    layout.places[i] = {{dtype, shape}, *size, open->second};
    layout.buckets[open->second].size += *size;
    layout.buckets[open->second].variables.push_back(i);
  }
  // With the roundest sizes first, those stay aligned without any padding.
  const auto roundness = [&](size_t variable) {
    return std::gcd(layout.places[variable].size, 64);
  };
  for (Bucket& bucket : layout.buckets) {
    std::ranges::sort(bucket.variables, [&](size_t a, size_t b) {
      return std::pair(roundness(a), a) > std::pair(roundness(b), b);
    });
    int64_t end = 0;
    for (const size_t variable : bucket.variables) {
      layout.places[variable].offset = end;
      end += layout.places[variable].size;
    }
  }
  return layout;
}

BucketLayout::Piece BucketLayout::PieceFor(size_t variable,
                                           const Replica& replica) const {
  const Place& place = places[variable];
  const Shard shard = ShardFor(place.bucket, replica);
  const int64_t begin = std::max(place.offset, shard.begin);
  const int64_t end =
      std::min(place.offset + place.size, shard.begin + shard.size);
  if (end <= begin) return {};
  return {.size = end - begin,
          .offset_in_variable = begin - place.offset,
          .offset_in_shard = begin - shard.begin};
}

}  // namespace pardev::internal
