// Shapes, their limits, and size arithmetic that cannot overflow.

#ifndef PARDEV_COLLECTIVES_TENSOR_SPEC_H_
#define PARDEV_COLLECTIVES_TENSOR_SPEC_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"

namespace pardev {

// The most dimensions, and the most elements, that a tensor may have.
inline constexpr int kMaxRank = 64;
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

// Dimensions, outermost first. Empty for a scalar. "Rows" are the slices along
// the first dimension.
using Shape = absl::InlinedVector<int64_t, 4>;

// "[2, 3]".
std::string ShapeString(absl::Span<const int64_t> shape);

// The product of the dimensions. INVALID_ARGUMENT for a negative one, or past
// kMaxRank, or if the product of the nonzero ones is past kMaxElements.
absl::StatusOr<int64_t> ElementCount(absl::Span<const int64_t> shape);

// Describes dense, row-major memory.
struct TensorSpec {
  DType dtype = DType::kFloat32;
  Shape shape;

  // Fails as ElementCount does, and for a dtype without bytes.
  absl::StatusOr<size_t> ByteSize() const;

  // "float32[2, 3]".
  std::string ToString() const;

  bool operator==(const TensorSpec&) const = default;
};

// A run of consecutive items.
struct Shard {
  int64_t begin = 0;
  int64_t size = 0;
};

// Part `index` of `total` items split in order into `parts`. The first
// `total % parts` parts have one item more than the rest.
constexpr Shard ShardOf(int64_t total, int index, int parts) {
  const int64_t base = total / parts;
  const int64_t extra = total % parts;
  return {.begin = (base * index) + std::min<int64_t>(index, extra),
          .size = base + (index < extra ? 1 : 0)};
}

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_TENSOR_SPEC_H_
