#include "io/checksum.h"

#include <endian.h>
#include <isa-l/crc.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pardev::internal {
namespace {

// The highest bit of a CRC holds the coefficient of x^0.
constexpr uint32_t kPolynomialOne = 0x80000000;
constexpr uint32_t kCastagnoli = 0x82F63B78;

uint32_t MultiplyModulo(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    if ((a & kPolynomialOne) != 0) product ^= b;
    b = (b >> 1) ^ ((b & 1) * kCastagnoli);
  }
  return product;
}

unsigned char* ForIsal(absl::Span<const std::byte> bytes) {
  return reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
}

}  // namespace

uint32_t ExtendCrc32(uint32_t crc, absl::Span<const std::byte> bytes) {
  return crc32_gzip_refl(crc, ForIsal(bytes), bytes.size());
}

void Crc32c::Add(absl::Span<const std::byte> bytes) {
  size_ += bytes.size();
  while (!bytes.empty()) {
    const auto piece = bytes.subspan(0, 1 << 30);  // ISA-L counts in an int.
    value_ =
        ~crc32_iscsi(ForIsal(piece), static_cast<int>(piece.size()), ~value_);
    bytes.remove_prefix(piece.size());
  }
}

// Appending n bytes multiplies a CRC by x^(8 n).
void Crc32c::Add(const Crc32c& next) {
  uint32_t power = kPolynomialOne >> 8;
  for (uint64_t count = next.size_; count != 0; count >>= 1) {
    if ((count & 1) != 0) value_ = MultiplyModulo(value_, power);
    power = MultiplyModulo(power, power);
  }
  value_ ^= next.value_;
  size_ += next.size_;
}

std::string Crc32c::ToBase64() const {
  const uint32_t big = htobe32(value_);
  return absl::Base64Escape({reinterpret_cast<const char*>(&big), sizeof(big)});
}

std::optional<uint32_t> Crc32c::FromBase64(absl::string_view text) {
  std::string bytes;
  uint32_t big = 0;
  if (!absl::Base64Unescape(text, &bytes) || bytes.size() != sizeof(big)) {
    return std::nullopt;
  }
  std::memcpy(&big, bytes.data(), sizeof(big));
  return be32toh(big);
}

}  // namespace pardev::internal
