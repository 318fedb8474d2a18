// What the readers of formats use of a file system.

#ifndef PARDEV_IO_INPUT_FILE_H_
#define PARDEV_IO_INPUT_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/checksum.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

// One version of a file at a path or URL, for one thread at a time. Its calls
// block, and its errors do not name the file.
class InputFile {
 public:
  struct Range {
    uint64_t offset = 0;
    absl::Span<std::byte> bytes;
  };

  static absl::StatusOr<InputFile> Open(const std::string& url,
                                        const IoOptions& io);

  const FileReader& reader() const { return *reader_; }
  uint64_t size() const { return reader_->info().size; }

  // Fills `ranges`, which ascend. Neighbours share a request, and large ones
  // are fetched in parallel parts.
  //
  // Once calls have gone through all of the file in order, it is compared with
  // the store's checksum, if there is one. DATA_LOSS if it differs even after
  // the last call's ranges have been fetched again.
  absl::Status Read(absl::Span<const Range> ranges, const IoOptions& io);

 private:
  std::unique_ptr<FileReader> reader_;
  int connections_ = 1;
  Crc32c prefix_;  // Of as much of the file as has been read in order.
};

// FileSystem::List, for any path or URL.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& url,
                                                    const IoOptions& io);

// Hides what a URL that was given by mistake may hold: a password, or the query
// of a signed link.
std::string WithoutSecrets(std::string url);

// Calls `function`, which returns a Status or a StatusOr and may throw, and
// puts `path` before the message of any error.
template <typename Function>
auto NamingFile(const std::filesystem::path& path, Function&& function)
    -> decltype(function()) {
  auto result = CatchExceptions(std::forward<Function>(function));
  if (result.ok()) return result;
  if constexpr (requires { result.status(); }) {
    return WithContext(result.status(), WithoutSecrets(path));
  } else {
    return WithContext(result, WithoutSecrets(path));
  }
}

}  // namespace pardev::internal

#endif  // PARDEV_IO_INPUT_FILE_H_
