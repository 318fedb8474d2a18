// Takes the place of io/registry.cc, so that a fuzzer has no network code.

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "io/built_in.h"
#include "pardev/io/file_system.h"

namespace pardev {

absl::StatusOr<FileSystem*> FileSystemFor(const std::string& /*url*/) {
  static const std::shared_ptr<FileSystem> local =
      internal::MakePosixFileSystem();
  return local.get();
}

}  // namespace pardev
