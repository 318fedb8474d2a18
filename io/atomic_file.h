#ifndef PARDEV_IO_ATOMIC_FILE_H_
#define PARDEV_IO_ATOMIC_FILE_H_

#include <cstddef>
#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "io/file.h"

namespace pardev::internal {

// New contents for a path, which replace the old ones whole or not at all. Its
// calls block, and its errors do not name the file.
//
// The contents have no name until they are on the disk, so a kill leaves
// nothing behind. For the instant before the rename, and throughout on a file
// system without unnamed files, they are ".NAME.partial". That file is locked
// while its writer lives, and the next writer removes it.
class AtomicFile {
 public:
  enum class Staging { kUnnamedIfPossible, kNamed };

  AtomicFile() = default;
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  // Drops what has not been committed.
  ~AtomicFile();

  // Follows symbolic links, and keeps the permissions of the old file. Refuses
  // to replace one that is read-only or not regular. ABORTED if another writer
  // is in the way.
  absl::Status Open(const std::filesystem::path& path,
                    Staging staging = Staging::kUnnamedIfPossible);

  absl::Status Append(absl::Span<const std::byte> bytes) const {
    return file_.Write(bytes);
  }

  // Returns once the contents and their name are on the disk.
  absl::Status Commit();

 private:
  absl::Status RemoveAbandoned() const;
  absl::Status CreateNamed();
  absl::Status Name();
  absl::Status LockPartial(const File& file) const;

  File folder_;
  std::string name_;
  std::string partial_name_;
  File file_;
  bool named_ = false;  // Whether partial_name_ is file_.
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_ATOMIC_FILE_H_
