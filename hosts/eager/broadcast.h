// Broadcasting as in NumPy, and its index arithmetic.

#ifndef PARDEV_HOSTS_EAGER_BROADCAST_H_
#define PARDEV_HOSTS_EAGER_BROADCAST_H_

#include <cstddef>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

// The shape to which both broadcast, if there is one.
std::optional<Shape> BroadcastShape(const Shape& a, const Shape& b);

// How to walk a dense tensor together with two that broadcast to its shape.
// Dimensions are merged where possible, so that rows are as long as can be.
struct BroadcastPlan {
  struct Dimension {
    size_t size;
    // In elements, and 0 where that tensor repeats.
    size_t a_stride;
    size_t b_stride;
  };

  // The innermost dimension, whose strides are 0 or 1.
  Dimension row = {1, 1, 1};
  // The others, from the inside out.
  absl::InlinedVector<Dimension, 3> outer;
  // 0 if the dense tensor is empty.
  size_t rows = 1;

  // Calls visit(offset, a_offset, b_offset) for each row in order.
  template <typename Visit>
  void ForEachRow(Visit visit) const {
    absl::InlinedVector<size_t, 3> position(outer.size());
    size_t a = 0;
    size_t b = 0;
    for (size_t index = 0; index < rows; ++index) {
      visit(index * row.size, a, b);
      for (size_t d = 0; d < outer.size(); ++d) {
        a += outer[d].a_stride;
        b += outer[d].b_stride;
        if (++position[d] < outer[d].size) break;
        position[d] = 0;
        a -= outer[d].a_stride * outer[d].size;
        b -= outer[d].b_stride * outer[d].size;
      }
    }
  }
};

BroadcastPlan PlanBroadcast(const Shape& dense, const Shape& a, const Shape& b);

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_BROADCAST_H_
