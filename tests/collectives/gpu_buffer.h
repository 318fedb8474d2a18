// Memory on the GPU of the calling thread's rank.

#ifndef PARDEV_TESTS_COLLECTIVES_GPU_BUFFER_H_
#define PARDEV_TESTS_COLLECTIVES_GPU_BUFFER_H_

#include <cstddef>

#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/reference.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {

inline thread_local int this_threads_gpu = 0;

inline internal::cuda::Stream& MyStream() {
  return *internal::cuda::CurrentStream(this_threads_gpu).value();
}

// For the thread that made it.
class GpuBuffer : public Buffer {
 public:
  explicit GpuBuffer(size_t size)
      : memory_(internal::cuda::Buffer::Allocate(MyStream(), size).value()) {}

  std::byte* data() override { return static_cast<std::byte*>(memory_.get()); }
  void Upload(size_t offset, ByteView bytes) override {
    EXPECT_OK(internal::cuda::Upload(MyStream(), data() + offset, bytes.data(),
                                     bytes.size()));
  }
  Bytes Download(size_t offset, size_t size) override {
    Bytes bytes(size, 0);
    EXPECT_OK(internal::cuda::Download(MyStream(), bytes.data(),
                                       data() + offset, size));
    return bytes;
  }

 private:
  internal::cuda::Buffer memory_;
};

}  // namespace pardev::test

#endif  // PARDEV_TESTS_COLLECTIVES_GPU_BUFFER_H_
