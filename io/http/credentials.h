// Credentials from a vendor's own tool, which knows profiles, single sign-on
// and instance roles. pardev itself contacts no metadata address.

#ifndef PARDEV_IO_HTTP_CREDENTIALS_H_
#define PARDEV_IO_HTTP_CREDENTIALS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

struct ToolOutput {
  std::string text;     // What it printed; a secret.
  std::string failure;  // Why there is no text, for a message.
};

// Runs `command`, found on PATH, and blocks. The output is reused for two
// minutes, unless `refused` says that the store no longer takes it, and beyond
// that while the tool fails. Only `io` gives an error.
absl::StatusOr<ToolOutput> AskTool(const std::vector<std::string>& command,
                                   bool refused, const IoOptions& io);

}  // namespace pardev::internal

#endif  // PARDEV_IO_HTTP_CREDENTIALS_H_
