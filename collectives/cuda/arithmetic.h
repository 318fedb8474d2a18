// The value rules of Reduction, element by element, for kernels. Arithmetic<T>
// says how T is stored, and in which wide type it is combined.

#ifndef PARDEV_COLLECTIVES_CUDA_ARITHMETIC_H_
#define PARDEV_COLLECTIVES_CUDA_ARITHMETIC_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "collectives/combine_integers.h"
#include "gpu/host_device.h"
#include "pardev/collectives/float16.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal::cuda {

template <typename T>
struct IntegerArithmetic {
  using Stored = T;
  // Holds the exact sum of kMaxDevices values.
  using Wide = std::conditional_t<
      sizeof(T) <= 2, int32_t,
      std::conditional_t<sizeof(T) == 4, int64_t, __int128_t>>;

  PARDEV_HOST_DEVICE static Wide Widen(T value) { return value; }
  PARDEV_HOST_DEVICE static T Narrow(Wide value) {
    return static_cast<T>(value);
  }

  template <Reduction kReduction>
  PARDEV_HOST_DEVICE static Wide Combine(Wide a, Wide b) {
    if constexpr (kReduction == Reduction::kProd) {
      return Widen(CombineIntegers<kReduction>(Narrow(a), Narrow(b)));
    } else {
      return CombineIntegers<kReduction>(a, b);
    }
  }
};

template <typename To, typename From>
PARDEV_HOST_DEVICE To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Floats are stored as bits, and every NaN as the one that the CPU gives.
template <typename T>
struct FloatArithmetic {
  using Stored = std::conditional_t<
      sizeof(T) == 2, uint16_t,
      std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  using Wide = std::conditional_t<sizeof(T) == 8, double, float>;

  PARDEV_HOST_DEVICE static Wide Widen(Stored bits) {
    if constexpr (std::is_same_v<T, Float16>) {
      return __half2float(__half_raw{bits});
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return BitCast<float>(uint32_t{bits} << 16);
    } else {
      return BitCast<T>(bits);
    }
  }

  PARDEV_HOST_DEVICE static Stored Narrow(Wide value) {
    const bool is_nan = std::isnan(value);
    if constexpr (std::is_same_v<T, Float16>) {
      return is_nan ? 0x7E00 : __half_raw(__float2half_rn(value)).x;
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return is_nan ? 0x7FC0 : __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
    } else if constexpr (std::is_same_v<T, float>) {
      return is_nan ? 0x7FC00000 : BitCast<Stored>(value);
    } else {
      return is_nan ? 0x7FF8000000000000 : BitCast<Stored>(value);
    }
  }

  // Min and max are IEEE 754's: a NaN wins, and -0 is less than 0.
  template <Reduction kReduction>
  PARDEV_HOST_DEVICE static Wide Combine(Wide a, Wide b) {
    if constexpr (kReduction == Reduction::kProd) {
      return a * b;
    } else if constexpr (kReduction == Reduction::kMin) {
      return std::isnan(a) || a < b || (a == b && std::signbit(a)) ? a : b;
    } else if constexpr (kReduction == Reduction::kMax) {
      return std::isnan(a) || a > b || (a == b && std::signbit(b)) ? a : b;
    } else {
      return a + b;
    }
  }
};

template <typename T>
using Arithmetic = std::conditional_t<std::is_integral_v<T>,
                                      IntegerArithmetic<T>, FloatArithmetic<T>>;

}  // namespace pardev::internal::cuda

#endif  // PARDEV_COLLECTIVES_CUDA_ARITHMETIC_H_
