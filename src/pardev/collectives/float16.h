// The two 16-bit floating-point types, as storage with conversions.

#ifndef PARDEV_COLLECTIVES_FLOAT16_H_
#define PARDEV_COLLECTIVES_FLOAT16_H_

#include <cstdint>

namespace pardev {

// IEEE 754 binary16.
struct Float16 {
  // Rounds to nearest, ties to even.
  static Float16 FromFloat(float value);
  float ToFloat() const;

  uint16_t bits;
};

// The upper half of a float32.
struct BFloat16 {
  // Rounds to nearest, ties to even.
  static BFloat16 FromFloat(float value);
  float ToFloat() const;

  uint16_t bits;
};

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_FLOAT16_H_
