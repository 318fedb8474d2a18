// The file systems that need no plugin.

#ifndef PARDEV_IO_BUILT_IN_H_
#define PARDEV_IO_BUILT_IN_H_

#include <memory>

#include "pardev/io/file_system.h"

namespace pardev::internal {

std::shared_ptr<FileSystem> MakePosixFileSystem();
std::shared_ptr<FileSystem> MakeS3FileSystem();
std::shared_ptr<FileSystem> MakeGcsFileSystem();

}  // namespace pardev::internal

#endif  // PARDEV_IO_BUILT_IN_H_
