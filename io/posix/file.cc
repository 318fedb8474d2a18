#include "io/posix/file.h"

#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"

namespace pardev::internal {

std::string VersionOf(const struct stat& info) {
  return absl::StrCat(info.st_ino, "-", info.st_size, "-", info.st_mtim.tv_sec,
                      "-", info.st_mtim.tv_nsec);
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
