#ifndef PARDEV_COLLECTIVES_STORE_H_
#define PARDEV_COLLECTIVES_STORE_H_

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace pardev {

// Keys and values that all processes of a job can reach, such as a launcher's
// database. It serves only to form a ProcessGroup. Both are any bytes; pardev's
// are text of under 100 and 1,000 bytes.
class Store {
 public:
  virtual ~Store() = default;

  // Gives `key` a value, in place of any earlier one, all at once.
  virtual absl::Status Set(absl::string_view key, absl::string_view value) = 0;

  // Blocks until `key` has a value, or returns DEADLINE_EXCEEDED after
  // `timeout`, which may be zero.
  virtual absl::StatusOr<std::string> Get(absl::string_view key,
                                          absl::Duration timeout) = 0;
};

// A store with a file per key in `folder`, which it makes if need be. The
// caller removes the folder. Thread-safe.
absl::StatusOr<std::unique_ptr<Store>> CreateFileStore(
    const std::filesystem::path& folder);

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_STORE_H_
