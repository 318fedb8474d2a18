#ifndef PARDEV_IO_FILE_H_
#define PARDEV_IO_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"

namespace pardev::internal {

// Owns a file descriptor. Its calls block, and its errors do not name the file.
class File {
 public:
  // A negative `descriptor`, as from a failed open(), stands for none.
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  // Does not wait for a pipe's writer.
  static absl::StatusOr<File> OpenToRead(const std::filesystem::path& path);

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  // FAILED_PRECONDITION unless it is a regular file.
  absl::StatusOr<uint64_t> Size() const;

  // Fills `bytes`. DATA_LOSS if the file ends first.
  absl::Status ReadAt(uint64_t offset, absl::Span<std::byte> bytes) const;

  absl::Status Write(absl::Span<const std::byte> bytes) const;

 private:
  int descriptor_;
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
