#ifndef PARDEV_TESTS_GPU_FIXTURE_H_
#define PARDEV_TESTS_GPU_FIXTURE_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {

inline std::shared_ptr<Stream> NewStream(int ordinal = 0) {
  return Stream::Create(ordinal).value();
}

template <typename T>
absl::StatusOr<Buffer> ToGpu(Stream& stream, const std::vector<T>& values) {
  PARDEV_ASSIGN_OR_RETURN(Buffer buffer,
                          Buffer::Allocate(stream, values.size() * sizeof(T)));
  PARDEV_RETURN_IF_ERROR(
      Upload(stream, buffer.get(), values.data(), buffer.size()));
  return buffer;
}

template <typename T = int>
absl::StatusOr<std::vector<T>> ToHost(Stream& stream, const Buffer& buffer) {
  std::vector<T> values(buffer.size() / sizeof(T));
  PARDEV_RETURN_IF_ERROR(Download(stream, values.data(), buffer));
  return values;
}

template <typename T = int>
T* Data(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

}  // namespace pardev::internal::cuda

#endif  // PARDEV_TESTS_GPU_FIXTURE_H_
