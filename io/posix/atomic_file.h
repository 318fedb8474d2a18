#ifndef PARDEV_IO_POSIX_ATOMIC_FILE_H_
#define PARDEV_IO_POSIX_ATOMIC_FILE_H_

#include <cstddef>
#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "io/posix/file.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

// New contents for a path, which replace the old ones whole or not at all. Its
// calls block, and its errors do not name the file.
//
// The contents have no name until they are on the disk, so a kill leaves
// nothing behind. For the instant before the rename, and throughout on a file
// system without unnamed files, they are ".NAME.partial". That file is locked
// while its writer lives, and the next writer removes it. Only one writer can
// have that name, so no other comes between its check of the old file's version
// and its rename.
class AtomicFile {
 public:
  enum class Staging { kUnnamedIfPossible, kNamed };

  AtomicFile() = default;
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  // Drops what has not been committed.
  ~AtomicFile();

  // Follows symbolic links, and keeps the old file's permissions, and as far as
  // it may, its owner and group. Refuses one that is read-only, is not regular,
  // or could not be renamed over. ABORTED if another writer is in the way.
  absl::Status Open(const std::filesystem::path& path,
                    Staging staging = Staging::kUnnamedIfPossible);

  absl::Status Append(absl::Span<const std::byte> bytes) const {
    return file_.Write(bytes);
  }

  // ABORTED unless the old file has the version that `options` ask for.
  absl::Status CheckOld(const WriteOptions& options) const;

  // Returns the new version, once the contents and their name are on the disk.
  absl::StatusOr<std::string> Commit(const WriteOptions& options = {});

 private:
  // Empty if there is no file.
  absl::StatusOr<std::string> VersionAt(const std::string& name) const;
  absl::Status RemoveAbandoned() const;
  absl::Status CreateNamed();
  absl::Status Name();
  bool IsPartial(const File& file) const;
  absl::Status LockPartial(const File& file) const;

  File folder_;
  std::string name_;
  std::string partial_name_;
  File file_;
  bool named_ = false;  // Whether partial_name_ is file_.
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_POSIX_ATOMIC_FILE_H_
