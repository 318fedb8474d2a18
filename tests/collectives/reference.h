// Test values, and what the rules in reduction.h make of them, computed one
// element at a time.

#ifndef PARDEV_TESTS_COLLECTIVES_REFERENCE_H_
#define PARDEV_TESTS_COLLECTIVES_REFERENCE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::test {

// A string, because its operations are fast in code that is not optimized.
using Bytes = std::string;
using ByteView = absl::string_view;

template <typename T>
Bytes ToBytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()),
          values.size() * sizeof(T)};
}

// One buffer of `count` elements per rank. Among ordinary values are each
// type's extremes, both zeros, subnormals, infinities and NaNs with payloads.
std::vector<Bytes> RandomInputs(DType dtype, int ranks, size_t count);

// Combines the inputs in order. A NaN result is the positive quiet NaN with no
// payload, except that a single input is returned as it is, and so is the first
// of 8-bit floats.
Bytes ReferenceReduce(DType dtype, Reduction reduction,
                      absl::Span<const Bytes> inputs);

// The reductions that are defined on `dtype`.
std::vector<Reduction> ReductionsOn(DType dtype);

// Every bit flipped: poison that no element of `bytes` equals.
Bytes Inverted(ByteView bytes);

// Empty if the two are equal; otherwise, where and how they first differ.
std::string FirstDifference(ByteView actual, ByteView expected);

}  // namespace pardev::test

#endif  // PARDEV_TESTS_COLLECTIVES_REFERENCE_H_
