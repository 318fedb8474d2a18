#include "io/posix/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "io/posix/file.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

constexpr mode_t kNewFileMode = 0666;
constexpr mode_t kPermissionBits = 0777;
constexpr int kMaxLinks = 40;
// Leaves room in a file's name for the marks of a partial one.
constexpr size_t kMaxStem = 240;

absl::Status SystemError() {
  return absl::ErrnoToStatus(errno, "cannot write");
}

absl::Status Contended() {
  return absl::AbortedError("cannot write: something else is writing it");
}

// Unlike weakly_canonical, also follows a link whose target does not exist yet.
absl::StatusOr<std::filesystem::path> FollowLinks(std::filesystem::path path) {
  for (int links = 0; links < kMaxLinks; ++links) {
    std::error_code not_a_link;
    const std::filesystem::path target =
        std::filesystem::read_symlink(path, not_a_link);
    if (not_a_link) return path;
    path = path.parent_path() / target;
  }
  return absl::ErrnoToStatus(ELOOP, "cannot write");
}

// The file to be replaced, if there is one.
absl::StatusOr<std::optional<struct statx>> OldFile(
    const std::filesystem::path& path) {
  struct statx info = {};
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_BASIC_STATS, &info) != 0) {
    if (errno == ENOENT && path.has_filename()) return std::nullopt;
    return SystemError();
  }
  const auto refuse = [](const char* cause) {
    return absl::FailedPreconditionError(absl::StrCat("cannot write: ", cause));
  };
  if (S_ISDIR(info.stx_mode)) return refuse("it is a directory");
  if (!S_ISREG(info.stx_mode)) return refuse("it is not a regular file");
  if (faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0) {
    return SystemError();
  }
  if ((info.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0) {
    return refuse("a mount point cannot be replaced; mount its folder instead");
  }
  if ((info.stx_attributes & STATX_ATTR_APPEND) != 0) {
    return refuse("it is append-only");
  }
  struct stat folder = {};
  const uid_t user = geteuid();
  if (stat((path.parent_path() / ".").c_str(), &folder) == 0 &&
      (folder.st_mode & S_ISVTX) != 0 && user != 0 && user != folder.st_uid &&
      user != info.stx_uid) {
    return refuse("it is another user's, and its folder is sticky");
  }
  return info;
}

// Some file systems have none of this to keep, so failures are ignored.
void KeepAccess(const std::filesystem::path& path, const struct statx& old,
                int file) {
  mode_t mode = old.stx_mode & kPermissionBits;
  if (fchown(file, old.stx_uid, old.stx_gid) == 0 ||
      fchown(file, -1, old.stx_gid) == 0) {
    constexpr char kAcl[] = "system.posix_acl_access";
    char acl[4096];
    const ssize_t size = getxattr(path.c_str(), kAcl, acl, sizeof(acl));
    if (size > 0) fsetxattr(file, kAcl, acl, size, 0);
  } else {
    // The writer's own group gets no more than it had.
    mode &= ~S_IRWXG | ((mode & S_IRWXO) << 3);
  }
  fchmod(file, mode);
}

// The only name of an unnamed file.
std::string ProcPath(const File& file) {
  return absl::StrCat("/proc/self/fd/", file.descriptor());
}

}  // namespace

AtomicFile::~AtomicFile() {
  if (named_ && IsPartial(file_))
    unlinkat(folder_.descriptor(), partial_name_.c_str(), 0);
}

absl::Status AtomicFile::Open(const std::filesystem::path& path,
                              Staging staging) {
  PARDEV_ASSIGN_OR_RETURN(const std::filesystem::path target,
                          FollowLinks(path));
  PARDEV_ASSIGN_OR_RETURN(const auto old, OldFile(target));
  name_ = target.filename().string();
  partial_name_ = absl::StrCat(".", name_.substr(0, kMaxStem), ".partial");
  const std::filesystem::path folder = target.parent_path() / ".";
  folder_ = File(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder_.is_open()) return SystemError();
  PARDEV_RETURN_IF_ERROR(RemoveAbandoned());

  if (staging == Staging::kUnnamedIfPossible) {
    file_ = File(openat(folder_.descriptor(), ".",
                        O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode));
  }
  if (!file_.is_open() || access(ProcPath(file_).c_str(), F_OK) != 0) {
    PARDEV_RETURN_IF_ERROR(CreateNamed());
  }
  if (old.has_value()) KeepAccess(target, *old, file_.descriptor());
  return absl::OkStatus();
}

absl::Status AtomicFile::CheckOld(const WriteOptions& options) const {
  PARDEV_ASSIGN_OR_RETURN(const std::string present, VersionAt(name_));
  return CheckVersion(options.if_version, present);
}

absl::StatusOr<std::string> AtomicFile::Commit(const WriteOptions& options) {
  // The kernel's own stamps are milliseconds apart, and inodes are reused, so
  // two files could otherwise have one version.
  timespec times[2] = {{.tv_nsec = UTIME_OMIT}};
  clock_gettime(CLOCK_REALTIME, &times[1]);
  futimens(file_.descriptor(), times);
  if (fsync(file_.descriptor()) != 0) return SystemError();
  PARDEV_RETURN_IF_ERROR(options.io.Check());
  if (!named_) PARDEV_RETURN_IF_ERROR(Name());
  PARDEV_RETURN_IF_ERROR(CheckOld(options));
  // Where locks do not work, another writer may have taken the name.
  if (!IsPartial(file_)) return Contended();
  PARDEV_ASSIGN_OR_RETURN(std::string version, VersionAt(partial_name_));
  if (renameat(folder_.descriptor(), partial_name_.c_str(),
               folder_.descriptor(), name_.c_str()) != 0) {
    return SystemError();
  }
  named_ = false;
  // EINVAL means that this file system does not flush folders.
  if (fsync(folder_.descriptor()) != 0 && errno != EINVAL) {
    return absl::ErrnoToStatus(errno, "written, but its folder is not flushed");
  }
  return version;
}

absl::StatusOr<std::string> AtomicFile::VersionAt(
    const std::string& name) const {
  // Opening makes a network file system ask its server.
  const File file(openat(folder_.descriptor(), name.c_str(),
                         O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat info = {};
  if (fstatat(folder_.descriptor(), name.c_str(), &info, 0) == 0) {
    return VersionOf(info);
  }
  if (errno == ENOENT) return "";
  return SystemError();
}

absl::Status AtomicFile::RemoveAbandoned() const {
  const File old(openat(folder_.descriptor(), partial_name_.c_str(),
                        O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!old.is_open() && errno == ENOENT) return absl::OkStatus();
  if (old.is_open()) {
    PARDEV_RETURN_IF_ERROR(LockPartial(old));
    if (unlinkat(folder_.descriptor(), partial_name_.c_str(), 0) == 0) {
      return absl::OkStatus();
    }
  }
  const int error = errno;
  return absl::ErrnoToStatus(error,
                             absl::StrCat("cannot remove ", partial_name_));
}

absl::Status AtomicFile::CreateNamed() {
  file_ = File(openat(folder_.descriptor(), partial_name_.c_str(),
                      O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode));
  if (!file_.is_open()) return errno == EEXIST ? Contended() : SystemError();
  PARDEV_RETURN_IF_ERROR(LockPartial(file_));
  named_ = true;
  return absl::OkStatus();
}

absl::Status AtomicFile::Name() {
  flock(file_.descriptor(), LOCK_EX | LOCK_NB);  // No one else can hold it yet.
  if (linkat(AT_FDCWD, ProcPath(file_).c_str(), folder_.descriptor(),
             partial_name_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return errno == EEXIST ? Contended() : SystemError();
  }
  named_ = true;
  return absl::OkStatus();
}

// Takes the right to rename or remove partial_name_, which `file` was opened
// as. A file system without locks gives that right to anyone.
absl::Status AtomicFile::LockPartial(const File& file) const {
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK) {
    return Contended();
  }
  return IsPartial(file) ? absl::OkStatus() : Contended();
}

bool AtomicFile::IsPartial(const File& file) const {
  struct stat opened = {};
  struct stat present = {};
  return fstat(file.descriptor(), &opened) == 0 &&
         fstatat(folder_.descriptor(), partial_name_.c_str(), &present, 0) ==
             0 &&
         opened.st_ino == present.st_ino;
}

}  // namespace pardev::internal
