#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace pardev::internal {

absl::StatusOr<File> File::OpenToRead(const std::filesystem::path& path) {
  File file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!file.is_open()) return absl::ErrnoToStatus(errno, "cannot open");
  return file;
}

absl::StatusOr<uint64_t> File::Size() const {
  struct stat info = {};
  if (fstat(descriptor(), &info) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read");
  }
  if (S_ISREG(info.st_mode)) return info.st_size;
  return absl::FailedPreconditionError(
      S_ISDIR(info.st_mode) ? "is a directory" : "is not a regular file");
}

absl::Status File::ReadAt(uint64_t offset, absl::Span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t got = pread(descriptor(), bytes.data(), bytes.size(),
                              static_cast<off_t>(offset));
    if (got == 0) {
      return absl::DataLossError("truncated: the file shrank as it was read");
    }
    if (got < 0) {
      if (errno == EINTR) continue;
      return absl::ErrnoToStatus(errno, "cannot read");
    }
    offset += got;
    bytes.remove_prefix(got);
  }
  return absl::OkStatus();
}

absl::Status File::Write(absl::Span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor(), bytes.data(), bytes.size());
    if (written < 0) {
      if (errno == EINTR) continue;
      return absl::ErrnoToStatus(errno, "cannot write");
    }
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
