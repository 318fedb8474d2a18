// What the transfers of all file systems share: settings, threads and retries.

#ifndef PARDEV_IO_TRANSFER_H_
#define PARDEV_IO_TRANSFER_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

// What one request moves of a large transfer.
inline constexpr uint64_t kPartBytes = uint64_t{8} << 20;

// The value of the first of these environment variables that has one, without
// the spaces around it, or else nothing.
std::string FirstVariable(std::initializer_list<const char*> names);

// The PARDEV_IO_ variables of docs/storage.md.
struct TransferSettings {
  static absl::StatusOr<TransferSettings> FromEnvironment();

  int connections = 16;
  int attempts = 10;
  int stall_ms = 30'000;
};

// Calls `work` for each index below `count`, on up to `threads` threads, this
// one among them, and blocks. The first error stops the rest, through the
// options that they are given.
absl::Status ParallelFor(
    size_t count, int threads, const IoOptions& io,
    absl::FunctionRef<absl::Status(size_t, const IoOptions&)> work);

// Calls `attempt` again, after ever longer pauses, while it is UNAVAILABLE.
absl::Status Retry(int attempts, const IoOptions& io,
                   absl::FunctionRef<absl::Status()> attempt);

// ABORTED unless `present`, which is empty for no file, is `expected`.
absl::Status CheckVersion(const std::optional<std::string>& expected,
                          const std::string& present);
// The same error, from a store that does not say what it has.
absl::Status StaleWriteError(const std::string& expected);

absl::Status ChangedWhileReadError();

// OUT_OF_RANGE unless `buffers`, from `offset` on, lie within the file.
absl::Status CheckRange(const FileInfo& info, uint64_t offset,
                        ReadBuffers buffers);

}  // namespace pardev::internal

#endif  // PARDEV_IO_TRANSFER_H_
