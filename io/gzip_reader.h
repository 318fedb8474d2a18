#ifndef PARDEV_IO_GZIP_READER_H_
#define PARDEV_IO_GZIP_READER_H_

#include <zlib.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

// Reads a file or a pipe from its start, and unpacks it if it is gzip. Its
// calls block, and its errors do not name the file. zlib's own gzread loses
// data when a signal interrupts it.
class GzipReader {
 public:
  static absl::StatusOr<std::unique_ptr<GzipReader>> Open(
      const std::string& url, const IoOptions& io);
  GzipReader(const GzipReader&) = delete;
  GzipReader& operator=(const GzipReader&) = delete;
  ~GzipReader();

  // As it is stored. Unset for a pipe.
  std::optional<uint64_t> size() const { return size_; }

  // Known after the first read.
  bool is_packed() const { return is_packed_; }

  // Fills `bytes`, or less if the stream ends, and returns how many it read.
  // DATA_LOSS for a damaged stream; the checksum is checked at its end.
  absl::StatusOr<size_t> Read(absl::Span<std::byte> bytes);

  // Goes back to the start of a file. One that fits the buffer is not fetched
  // again.
  void Rewind();

 private:
  enum class State : uint8_t {
    kAtStart,
    kPlain,
    kInMember,
    kAfterMember,
    kEnded
  };

  // Reads some bytes from an offset, and counts them. 0 is the end.
  using Source =
      std::function<absl::StatusOr<size_t>(uint64_t, absl::Span<std::byte>)>;

  GzipReader() = default;

  // Has `count` bytes of input ready, unless the file ends first.
  absl::Status Buffer(size_t count);
  absl::Status BeginMember();
  // Writes some of the output that `stream_` has room for, or ends.
  absl::Status Advance();

  Source source_;
  std::optional<uint64_t> size_;
  std::unique_ptr<Bytef[]> input_;
  size_t capacity_ = 0;
  size_t held_ = 0;       // How much of input_ is filled.
  uint64_t fetched_ = 0;  // Where in the file that ends.
  z_stream stream_ = {};
  State state_ = State::kAtStart;
  bool is_packed_ = false;
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_GZIP_READER_H_
