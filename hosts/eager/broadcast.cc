#include "hosts/eager/broadcast.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {
namespace {

// Dimension `index` counted from the end, where missing ones are 1.
int64_t FromEnd(const Shape& shape, size_t index) {
  return index < shape.size() ? shape[shape.size() - 1 - index] : 1;
}

}  // namespace

std::optional<Shape> BroadcastShape(const Shape& a, const Shape& b) {
  Shape result(std::max(a.size(), b.size()));
  for (size_t index = 0; index < result.size(); ++index) {
    const int64_t a_size = FromEnd(a, index);
    const int64_t b_size = FromEnd(b, index);
    if (a_size != b_size && a_size != 1 && b_size != 1) return std::nullopt;
    result[result.size() - 1 - index] = a_size == 1 ? b_size : a_size;
  }
  return result;
}

BroadcastPlan PlanBroadcast(const Shape& dense, const Shape& a,
                            const Shape& b) {
  BroadcastPlan plan;
  BroadcastPlan::Dimension* last = nullptr;
  size_t a_count = 1;
  size_t b_count = 1;
  for (size_t index = 0; index < dense.size(); ++index) {
    const auto size = static_cast<size_t>(FromEnd(dense, index));
    if (size == 0) return {.rows = 0};
    if (size == 1) continue;
    const BroadcastPlan::Dimension next = {
        size, FromEnd(a, index) == 1 ? 0 : a_count,
        FromEnd(b, index) == 1 ? 0 : b_count};
    if (last == nullptr) {
      plan.row = next;
      last = &plan.row;
    } else if (next.a_stride == last->a_stride * last->size &&
               next.b_stride == last->b_stride * last->size) {
      last->size *= size;
    } else {
      last = &plan.outer.emplace_back(next);
    }
    a_count *= FromEnd(a, index);
    b_count *= FromEnd(b, index);
  }
  for (const BroadcastPlan::Dimension& dimension : plan.outer) {
    plan.rows *= dimension.size;
  }
  return plan;
}

}  // namespace pardev::internal
