#ifndef PARDEV_IO_CHECKSUM_H_
#define PARDEV_IO_CHECKSUM_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pardev::internal {

// zlib's CRC-32 of what gave `crc`, followed by `bytes`.
uint32_t ExtendCrc32(uint32_t crc, absl::Span<const std::byte> bytes);

// The CRC32C of the bytes that have been added.
class Crc32c {
 public:
  void Add(absl::Span<const std::byte> bytes);
  // Adds the bytes that `next` has seen.
  void Add(const Crc32c& next);

  uint32_t value() const { return value_; }
  uint64_t size() const { return size_; }

  // As S3 and GCS write it: big-endian, in base 64.
  std::string ToBase64() const;
  static std::optional<uint32_t> FromBase64(absl::string_view text);

 private:
  uint32_t value_ = 0;
  uint64_t size_ = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_CHECKSUM_H_
