// The two 16-bit floating-point types, as storage with conversions. These are
// constexpr, so CUDA code built with --expt-relaxed-constexpr can call them.

#ifndef PARDEV_COLLECTIVES_FLOAT16_H_
#define PARDEV_COLLECTIVES_FLOAT16_H_

#include <bit>
#include <cstdint>

namespace pardev {

// IEEE 754 binary16.
struct Float16 {
  // Rounds to nearest, ties to even.
  static constexpr Float16 FromFloat(float value);
  constexpr float ToFloat() const;

  uint16_t bits;
};

// The upper half of a float32.
struct BFloat16 {
  // Rounds to nearest, ties to even.
  static constexpr BFloat16 FromFloat(float value);
  constexpr float ToFloat() const;

  uint16_t bits;
};

namespace internal {

inline constexpr uint32_t kFloatSignMask = 0x80000000;
inline constexpr uint32_t kFloatInfinity = 0x7F800000;
// Mantissa bits that float32 has and float16 lacks.
inline constexpr int kHalfExtraBits = 13;
// The difference of the two exponent biases, in float32's exponent field.
inline constexpr uint32_t kHalfBiasDifference = (127 - 15) << 23;

// Drops the low `bits` bits, rounding to nearest, ties to even.
constexpr uint32_t ShiftRounding(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

}  // namespace internal

constexpr Float16 Float16::FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & ~internal::kFloatSignMask;
  uint32_t half = 0;
  if (magnitude > internal::kFloatInfinity) {
    half = 0x7E00 | ((magnitude >> internal::kHalfExtraBits) & 0x3FF);
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
    half = 0x7C00;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    half = internal::ShiftRounding(magnitude - internal::kHalfBiasDifference,
                                   internal::kHalfExtraBits);
  } else if (magnitude > std::bit_cast<uint32_t>(0x1p-25F)) {
    // A subnormal. Integers ignore the thread's rounding mode.
    half = internal::ShiftRounding((magnitude & 0x7FFFFF) | 0x800000,
                                   126 - static_cast<int>(magnitude >> 23));
  }
  return {
      static_cast<uint16_t>(half | ((bits & internal::kFloatSignMask) >> 16))};
}

constexpr float Float16::ToFloat() const {
  const uint32_t magnitude = bits & 0x7FFFU;
  uint32_t wide =
      (magnitude << internal::kHalfExtraBits) + internal::kHalfBiasDifference;
  if (magnitude >= 0x7C00) {
    wide = (magnitude << internal::kHalfExtraBits) | internal::kFloatInfinity;
  } else if (magnitude < 0x400) {
    wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(
      wide | ((uint32_t{bits} << 16) & internal::kFloatSignMask));
}

constexpr BFloat16 BFloat16::FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan =
      (bits & ~internal::kFloatSignMask) > internal::kFloatInfinity;
  return {static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40
                                       : internal::ShiftRounding(bits, 16))};
}

constexpr float BFloat16::ToFloat() const {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_FLOAT16_H_
