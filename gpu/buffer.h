// GPU memory: cached, and ordered between the streams that use it.

#ifndef PARDEV_GPU_BUFFER_H_
#define PARDEV_GPU_BUFFER_H_

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpu/stream.h"

namespace pardev::internal::cuda {

struct Block;

// Owns memory on one GPU, aligned to 256 bytes. Move-only and thread-safe. Call
// Read or Write before enqueuing work that uses it. It may then be destroyed at
// once, on any thread: that never blocks, and the memory is reused only after
// the work.
class Buffer {
 public:
  // The memory is uninitialized, and counts as written by `stream`. Blocks only
  // if the cache has no block of this size. RESOURCE_EXHAUSTED if the GPU is
  // full. For zero bytes, get() is null.
  static absl::StatusOr<Buffer> Allocate(Stream& stream, size_t bytes);

  Buffer() = default;

  void* get() const { return data_; }
  size_t size() const { return size_; }

  // Orders later work on `stream`, of any GPU, after the last write. Fails if
  // that write is known to have failed. Does not block.
  absl::Status Read(Stream& stream) const;

  // Orders later work on `stream` after every earlier use, and makes it the
  // writer. Does not block.
  absl::Status Write(Stream& stream) const;

  // Read and Write at once, for work in place.
  absl::Status Update(Stream& stream) const;

  // The error of the last write, if it is known to have failed.
  absl::Status status() const;

  // How long the thread that last wrote it would wait for its GPU.
  absl::Duration timeout() const;

 private:
  struct Recycle {
    void operator()(Block* block) const;
  };

  std::unique_ptr<Block, Recycle> block_;
  void* data_ = nullptr;
  size_t size_ = 0;
};

// The next four act on the Buffer of the stream's GPU that holds an address. If
// none does, they leave that address out.

// Calls Write.
absl::Status NoteWrite(Stream& stream, const void* address);

// Whether an input that `stream` has read is still good. Call it once the
// outputs count as written: a failure before that would not have reached them.
absl::Status RecheckInput(const Stream& stream, const void* input);

// Orders later work on `stream` as Read and Write would, for work that may yet
// be called off. Returns a new position, which inherits a failure of `input`.
absl::StatusOr<Stream::Position> BeginUse(Stream& stream, const void* input,
                                          const void* output);

// Once that work is certain, makes `output` count as written at that position.
// Calls no CUDA.
void CommitUse(Stream& stream, const void* output, Stream::Position position);

// Whether `address` is in memory that a Buffer of that GPU has, or had.
bool IsPooled(int ordinal, const void* address);

struct MemoryUse {
  size_t in_use = 0;
  // Taken from CUDA: what is in use, and the cache.
  size_t reserved = 0;
};
MemoryUse GetMemoryUse(int ordinal);

// Bounds what is reserved on a GPU. By default only its size does.
void SetMemoryLimit(int ordinal, size_t bytes);

// Gives a GPU's cache back to CUDA, once no stream has work left on any GPU.
absl::Status ReleaseCachedMemory(int ordinal, absl::Duration timeout);

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_BUFFER_H_
