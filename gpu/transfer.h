// Copies in stream order. Host memory may be pageable: it goes through pinned
// staging memory, so no copy can block inside CUDA. Any count may be zero. A
// timeout bounds each wait, of which a long copy has several.

#ifndef PARDEV_GPU_TRANSFER_H_
#define PARDEV_GPU_TRANSFER_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/waiting.h"

namespace pardev::internal::cuda {

// Returns once `host` has been read. Blocks only if the staging memory is full.
absl::Status Upload(Stream& stream, void* device, const void* host,
                    size_t bytes, absl::Duration timeout = ThreadTimeout());

// Blocks until `host` is filled, and fails as Stream::Synchronize does. Never
// writes to `host` after it has returned.
absl::Status Download(Stream& stream, void* host, const void* device,
                      size_t bytes, absl::Duration timeout = ThreadTimeout());

// Reads all of `buffer`. Fails if its write did, even while this call waited.
absl::Status Download(Stream& stream, void* host, const Buffer& buffer,
                      absl::Duration timeout = ThreadTimeout());

// The same for the `bytes` at `part`, which lie within `buffer`.
absl::Status Download(Stream& stream, void* host, const Buffer& buffer,
                      const void* part, size_t bytes, absl::Duration timeout);

// Copies between any two GPUs, or within one. Blocks as Stream::Enqueue.
absl::Status Copy(Stream& stream, void* to, const void* from, size_t bytes);

// Sets each byte to `value`. Blocks as Stream::Enqueue.
absl::Status Fill(Stream& stream, void* device, int value, size_t bytes);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_TRANSFER_H_
