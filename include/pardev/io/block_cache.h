#ifndef PARDEV_IO_BLOCK_CACHE_H_
#define PARDEV_IO_BLOCK_CACHE_H_

#include <cstddef>
#include <memory>

#include "absl/time/time.h"
#include "pardev/io/file_system.h"

namespace pardev {

struct BlockCacheOptions {
  // Reads of this size or more bypass the cache.
  size_t block_bytes = size_t{256} << 10;
  // Beyond this, the least recently used blocks go.
  size_t max_bytes = size_t{32} << 20;
  // An older block is fetched again.
  absl::Duration max_age = absl::Minutes(1);
};

// Returns `base` with its small reads served from blocks in memory. Concurrent
// readers of a block share one fetch. Open always asks `base`, and drops the
// file's blocks of other versions, so nothing stale is read.
std::shared_ptr<FileSystem> WithBlockCache(
    std::shared_ptr<FileSystem> base, const BlockCacheOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_IO_BLOCK_CACHE_H_
