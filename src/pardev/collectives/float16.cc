#include "pardev/collectives/float16.h"

#include <bit>
#include <cstdint>

namespace pardev {
namespace {

constexpr uint32_t kSignMask = 0x80000000;
constexpr uint32_t kInfinityBits = 0x7F800000;
// Mantissa bits that float32 has and float16 lacks.
constexpr int kExtraBits = 13;
// The difference of the two exponent biases, in float32's exponent field.
constexpr uint32_t kBiasDifference = (127 - 15) << 23;

// Drops the low `bits` bits, rounding to nearest, ties to even.
constexpr uint32_t ShiftRounding(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

}  // namespace

Float16 Float16::FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & ~kSignMask;
  uint32_t half = 0;
  if (magnitude > kInfinityBits) {
    half = 0x7E00 | ((magnitude >> kExtraBits) & 0x3FF);
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
    half = 0x7C00;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    half = ShiftRounding(magnitude - kBiasDifference, kExtraBits);
  } else {
    // Floats from 0.5 up are 2^-24 apart, as float16's subnormals are, so the
    // addition does the rounding.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
           std::bit_cast<uint32_t>(0.5F);
  }
  return {static_cast<uint16_t>(half | ((bits & kSignMask) >> 16))};
}

float Float16::ToFloat() const {
  const uint32_t magnitude = bits & 0x7FFFU;
  uint32_t wide = (magnitude << kExtraBits) + kBiasDifference;
  if (magnitude >= 0x7C00) {
    wide = (magnitude << kExtraBits) | kInfinityBits;
  } else if (magnitude < 0x400) {
    wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(wide | ((uint32_t{bits} << 16) & kSignMask));
}

BFloat16 BFloat16::FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & ~kSignMask) > kInfinityBits;
  return {static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40
                                       : ShiftRounding(bits, 16))};
}

float BFloat16::ToFloat() const {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace pardev
