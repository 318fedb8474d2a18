#ifndef PARDEV_IO_GZIP_READER_H_
#define PARDEV_IO_GZIP_READER_H_

#include <zlib.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "io/file.h"

namespace pardev::internal {

// Reads a file or a pipe from its start, and unpacks it if it is gzip. Its
// calls block, and its errors do not name the file. zlib's own gzread loses
// data when a signal interrupts it.
class GzipReader {
 public:
  static absl::StatusOr<std::unique_ptr<GzipReader>> Open(
      const std::filesystem::path& path);
  GzipReader(const GzipReader&) = delete;
  GzipReader& operator=(const GzipReader&) = delete;
  ~GzipReader();

  // Known after the first read.
  bool is_packed() const { return is_packed_; }

  // Fills `bytes`, or less if the stream ends, and returns how many it read.
  // DATA_LOSS for a damaged stream; the checksum is checked at its end.
  absl::StatusOr<size_t> Read(absl::Span<std::byte> bytes);

  // Goes back to the start of a regular file.
  absl::Status Rewind();

 private:
  enum class State : uint8_t {
    kAtStart,
    kPlain,
    kInMember,
    kAfterMember,
    kEnded
  };

  explicit GzipReader(File file);

  // Has `count` bytes of input ready, unless the file ends first.
  absl::Status Buffer(size_t count);
  absl::Status BeginMember();
  // Writes some of the output that `stream_` has room for, or ends.
  absl::Status Advance();

  File file_;
  std::vector<Bytef> input_;
  z_stream stream_ = {};
  State state_ = State::kAtStart;
  bool is_packed_ = false;
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_GZIP_READER_H_
