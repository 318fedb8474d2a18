// Files, on a local disk or behind a URL. docs/storage.md has the schemes and
// their settings.

#ifndef PARDEV_IO_FILE_SYSTEM_H_
#define PARDEV_IO_FILE_SYSTEM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

struct pardev_file_system;  // NOLINT(readability-identifier-naming): of C.

namespace pardev {

// Ends a call early, with DEADLINE_EXCEEDED or CANCELLED. Without either, a
// transfer still fails once it has stalled or failed too often.
struct IoOptions {
  absl::Time deadline = absl::InfiniteFuture();
  std::stop_token stop;

  // OK unless the call should end now.
  absl::Status Check() const;
};

struct WriteOptions {
  // Writes only if this is the file's version at that instant; empty means that
  // there must be no file. Unset, replaces whatever is there.
  std::optional<std::string> if_version;
  IoOptions io;
};

struct FileInfo {
  uint64_t size = 0;
  // Opaque, and never empty. It changes whenever the contents do.
  std::string version;
  // Of the contents, if the store keeps one.
  std::optional<uint32_t> crc32c;
};

// Pieces of memory that stand for one run of a file's bytes.
using ReadBuffers = absl::Span<const absl::Span<std::byte>>;
using WriteBuffers = absl::Span<const absl::Span<const std::byte>>;

// One version of a file. Thread-safe. Its calls block.
class FileReader {
 public:
  virtual ~FileReader() = default;

  virtual const FileInfo& info() const = 0;

  // Fills `buffers` from `offset` on, which must all lie within the size.
  // ABORTED if that version is gone. After a failure they hold anything.
  virtual absl::Status Read(uint64_t offset, ReadBuffers buffers,
                            const IoOptions& io) const = 0;

  // All of the file as read-only memory, which may outlive the reader.
  // UNIMPLEMENTED where files cannot be mapped.
  virtual absl::StatusOr<std::shared_ptr<const std::byte>> Map(
      const IoOptions& /*io*/) const {
    return absl::UnimplementedError("cannot be mapped");
  }

  // Drops any copy that it keeps, since what was read proved to be damaged.
  virtual void DropCache() const {}
};

// The files of one URL scheme. Thread-safe. Its calls block, take whole URLs,
// and do not name them in errors. NOT_FOUND means that a file is known to be
// absent, never that it may not be seen.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // FAILED_PRECONDITION if it is known to be something other than a file.
  virtual absl::StatusOr<std::unique_ptr<FileReader>> Open(
      const std::string& url, const IoOptions& io) = 0;

  // The names directly in a folder, sorted. Those of folders end with '/'.
  virtual absl::StatusOr<std::vector<std::string>> List(
      const std::string& url, const IoOptions& io) = 0;

  // A file that is absent already is no error.
  virtual absl::Status Delete(const std::string& url, const IoOptions& io) = 0;

  // Creates or replaces a file, and returns its version once it is durable.
  // ABORTED if `options.if_version` does not hold. After any failure or a kill
  // the file is whole, as the old one or the new.
  virtual absl::StatusOr<std::string> Write(const std::string& url,
                                            WriteBuffers contents,
                                            const WriteOptions& options) = 0;

  // Finds most reasons for which Write would fail, and changes nothing.
  virtual absl::Status CheckWritable(const std::string& /*url*/,
                                     const IoOptions& /*io*/) {
    return absl::OkStatus();
  }
};

// The file system of `url`'s scheme, or the local one for a path. It is never
// destroyed. UNIMPLEMENTED for an unknown scheme.
absl::StatusOr<FileSystem*> FileSystemFor(const std::string& url);

// These add a scheme, for good. ALREADY_EXISTS if it is taken.
absl::Status RegisterFileSystem(const std::string& scheme,
                                std::shared_ptr<FileSystem> file_system);
// For a table of pardev/c/file_system.h, whose small reads are then cached.
// FAILED_PRECONDITION if it is too old, too new or incomplete.
absl::Status RegisterFileSystem(const pardev_file_system& table);
// For the table of a shared library. Loading one again does nothing.
absl::Status LoadFileSystemPlugin(const std::string& library);

}  // namespace pardev

#endif  // PARDEV_IO_FILE_SYSTEM_H_
