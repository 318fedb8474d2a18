#ifndef PARDEV_IO_POSIX_FILE_H_
#define PARDEV_IO_POSIX_FILE_H_

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device_thread/descriptor.h"

namespace pardev::internal {

// An open file. Its calls block, and its errors do not name the file.
class File : public Descriptor {
 public:
  using Descriptor::Descriptor;

  // Fills `bytes`. DATA_LOSS if the file ends first.
  absl::Status ReadAt(uint64_t offset, absl::Span<std::byte> bytes) const;

  absl::Status Write(absl::Span<const std::byte> bytes) const;
};

// A local file's version. It leaves out the device, whose number differs among
// the clients of a network file system.
std::string VersionOf(const struct stat& info);

}  // namespace pardev::internal

#endif  // PARDEV_IO_POSIX_FILE_H_
