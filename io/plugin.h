#ifndef PARDEV_IO_PLUGIN_H_
#define PARDEV_IO_PLUGIN_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "pardev/c/file_system.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

// Loads a plugin for good, and returns its table, unchecked.
absl::StatusOr<const pardev_file_system*> OpenPlugin(
    const std::string& library);

// FAILED_PRECONDITION if `table` is too old, too new or incomplete.
absl::StatusOr<std::shared_ptr<FileSystem>> FromTable(
    const pardev_file_system& table);

}  // namespace pardev::internal

#endif  // PARDEV_IO_PLUGIN_H_
