#ifndef PARDEV_COLLECTIVES_BYTE_RANGE_H_
#define PARDEV_COLLECTIVES_BYTE_RANGE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

struct ByteRange {
  size_t begin;
  size_t size;
};

// Part `index` of `bytes` cut into `parts`, at multiples of `line_bytes`. The
// first is the largest.
inline ByteRange SplitOnLines(size_t bytes, size_t line_bytes, int index,
                              int parts) {
  const size_t lines = (bytes + line_bytes - 1) / line_bytes;
  const Shard shard = ShardOf(static_cast<int64_t>(lines), index, parts);
  const size_t begin = std::min(bytes, shard.begin * line_bytes);
  return {begin, std::min(bytes - begin, shard.size * line_bytes)};
}

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_BYTE_RANGE_H_
