// Paths, and file:// URLs.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "io/buffers.h"
#include "io/built_in.h"
#include "io/posix/atomic_file.h"
#include "io/posix/file.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

std::string PathOf(const std::string& url) {
  constexpr absl::string_view kPrefix = "file://";
  return url.substr(absl::StartsWithIgnoreCase(url, kPrefix) ? kPrefix.size()
                                                             : 0);
}

// It goes on reading its file after another has taken the name.
class PosixReader final : public FileReader {
 public:
  PosixReader(File file, const struct stat& info)
      : file_(std::move(file)),
        info_{static_cast<uint64_t>(info.st_size), VersionOf(info)} {}

  const FileInfo& info() const override { return info_; }

  absl::Status Read(uint64_t offset, ReadBuffers buffers,
                    const IoOptions& io) const override {
    PARDEV_RETURN_IF_ERROR(CheckRange(info_, offset, buffers));
    BufferCursor cursor(buffers);
    for (absl::Span<std::byte> piece;
         !(piece = cursor.Next(kPartBytes)).empty(); offset += piece.size()) {
      PARDEV_RETURN_IF_ERROR(io.Check());
      PARDEV_RETURN_IF_ERROR(file_.ReadAt(offset, piece));
    }
    // Something may be writing it in place.
    struct stat now = {};
    if (fstat(file_.descriptor(), &now) != 0) {
      return absl::ErrnoToStatus(errno, "cannot read");
    }
    return VersionOf(now) == info_.version ? absl::OkStatus()
                                           : ChangedWhileReadError();
  }

  absl::StatusOr<std::shared_ptr<const std::byte>> Map(
      const IoOptions& io) const override {
    PARDEV_RETURN_IF_ERROR(Read(0, {}, io));
    const size_t size = std::max<size_t>(info_.size, 1);
    void* const data =
        mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
    if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map");
    return std::shared_ptr<const std::byte>(
        static_cast<const std::byte*>(data),
        [data, size](const std::byte*) { munmap(data, size); });
  }

 private:
  File file_;
  FileInfo info_;
};

class PosixFileSystem final : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<FileReader>> Open(
      const std::string& url, const IoOptions& io) override {
    PARDEV_RETURN_IF_ERROR(io.Check());
    // Does not wait for a pipe's writer.
    File file(open(PathOf(url).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    struct stat info = {};
    if (!file.is_open() || fstat(file.descriptor(), &info) != 0) {
      return absl::ErrnoToStatus(errno, "cannot open");
    }
    if (!S_ISREG(info.st_mode)) {
      return absl::FailedPreconditionError(
          S_ISDIR(info.st_mode) ? "is a directory" : "is not a regular file");
    }
    return std::make_unique<PosixReader>(std::move(file), info);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& url,
                                                const IoOptions& io) override {
    std::vector<std::string> names;
    std::error_code error;
    std::error_code dangling;
    for (std::filesystem::directory_iterator entry(PathOf(url), error), end;
         !error && entry != end; entry.increment(error)) {
      PARDEV_RETURN_IF_ERROR(io.Check());
      names.push_back(entry->path().filename().string() +
                      (entry->is_directory(dangling) ? "/" : ""));
    }
    if (error) return absl::ErrnoToStatus(error.value(), "cannot list");
    std::ranges::sort(names);
    return names;
  }

  absl::Status Delete(const std::string& url, const IoOptions& io) override {
    PARDEV_RETURN_IF_ERROR(io.Check());
    if (unlink(PathOf(url).c_str()) == 0 || errno == ENOENT) {
      return absl::OkStatus();
    }
    return absl::ErrnoToStatus(errno, "cannot delete");
  }

  absl::StatusOr<std::string> Write(const std::string& url,
                                    WriteBuffers contents,
                                    const WriteOptions& options) override {
    AtomicFile file;
    PARDEV_RETURN_IF_ERROR(file.Open(PathOf(url)));
    // Early too, so that a stale writer is not in its successor's way for long.
    PARDEV_RETURN_IF_ERROR(file.CheckOld(options));
    BufferCursor cursor(contents);
    absl::Span<const std::byte> piece;
    do {
      PARDEV_RETURN_IF_ERROR(file.Append(piece));
      PARDEV_RETURN_IF_ERROR(options.io.Check());
    } while (!(piece = cursor.Next(kPartBytes)).empty());
    return file.Commit(options);
  }

  absl::Status CheckWritable(const std::string& url,
                             const IoOptions& /*io*/) override {
    AtomicFile dropped;
    PARDEV_RETURN_IF_ERROR(dropped.Open(PathOf(url)));
    return dropped.Append({std::byte{0}});
  }
};

}  // namespace

std::shared_ptr<FileSystem> MakePosixFileSystem() {
  return std::make_shared<PosixFileSystem>();
}

}  // namespace pardev::internal
