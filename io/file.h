#ifndef PARDEV_IO_FILE_H_
#define PARDEV_IO_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/descriptor.h"
#include "device_thread/errors.h"

namespace pardev::internal {

// An open file. Its calls block, and its errors do not name the file.
class File : public Descriptor {
 public:
  using Descriptor::Descriptor;

  // Does not wait for a pipe's writer.
  static absl::StatusOr<File> OpenToRead(const std::filesystem::path& path);

  // FAILED_PRECONDITION unless it is a regular file.
  absl::StatusOr<uint64_t> Size() const;

  // Fills `bytes`. DATA_LOSS if the file ends first.
  absl::Status ReadAt(uint64_t offset, absl::Span<std::byte> bytes) const;

  absl::Status Write(absl::Span<const std::byte> bytes) const;
};

// Calls `function`, which returns a Status or a StatusOr and may throw, and
// puts `path` before the message of any error.
template <typename Function>
auto NamingFile(const std::filesystem::path& path, Function&& function)
    -> decltype(function()) {
  auto result = CatchExceptions(std::forward<Function>(function));
  if (result.ok()) return result;
  if constexpr (requires { result.status(); }) {
    return WithContext(result.status(), path.string());
  } else {
    return WithContext(result, path.string());
  }
}

}  // namespace pardev::internal

#endif  // PARDEV_IO_FILE_H_
