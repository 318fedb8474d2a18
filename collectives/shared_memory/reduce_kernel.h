#ifndef PARDEV_COLLECTIVES_SHARED_MEMORY_REDUCE_KERNEL_H_
#define PARDEV_COLLECTIVES_SHARED_MEMORY_REDUCE_KERNEL_H_

#include <cstddef>

#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal {

struct ReduceArguments {
  // A complex sum or mean as one of twice as many reals. Any other is
  // unchanged.
  ReduceArguments ByParts() const {
    if (!IsComplex(dtype) || reduction == Reduction::kProd) return *this;
    return {RealType(dtype), reduction, inputs,
            outputs,         2 * count, bypass_cache};
  }

  DType dtype;
  Reduction reduction;                        // Has passed CheckReduction.
  absl::Span<const std::byte* const> inputs;  // At least one.
  absl::Span<std::byte* const> outputs;
  size_t count;  // Elements in each input and output.
  // A hint that the outputs are too large to stay in the cache.
  bool bypass_cache = false;
};

// Combines the inputs element by element, first to last, and writes the result
// to every output. An element's bits do not depend on its position, on `count`
// or on the instruction set. An output may be exactly one of the inputs.
// Pointers need only their element's alignment. Does not allocate.
void ReduceElements(const ReduceArguments& arguments);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_SHARED_MEMORY_REDUCE_KERNEL_H_
