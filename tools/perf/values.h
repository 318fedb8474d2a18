// Seeded inputs whose reductions are exact in every type and in any order.

#ifndef PARDEV_TOOLS_PERF_VALUES_H_
#define PARDEV_TOOLS_PERF_VALUES_H_

#include <cstddef>
#include <cstdint>

#include "tools/perf/collective.h"

namespace pardev::perf {

// No right result has an element made of these bytes.
inline constexpr std::byte kPoison{0x7F};

void FillInput(const Call& call, uint64_t seed, std::byte* input);

// The elements of `output` that differ from the right ones in any bit. A mean
// of floats may be off by 2 units in the last place.
int64_t CountWrong(const Call& call, uint64_t seed, const std::byte* output);

}  // namespace pardev::perf

#endif  // PARDEV_TOOLS_PERF_VALUES_H_
