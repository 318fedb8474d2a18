#ifndef PARDEV_COLLECTIVES_COMPLEX_PRODUCT_H_
#define PARDEV_COLLECTIVES_COMPLEX_PRODUCT_H_

#include <limits>

namespace pardev::internal {

// The product of several complex numbers, for CPUs and GPUs. std::complex's
// treatment of infinities depends on the compiler. Must be compiled without
// fused multiply-add.
template <typename T>
struct ComplexProduct {
  // Both take the address of a real part, which the imaginary one follows.
  constexpr void Multiply(const T* factor) {
    const T next_real = (real * factor[0]) - (imaginary * factor[1]);
    imaginary = (real * factor[1]) + (imaginary * factor[0]);
    real = next_real;
  }
  constexpr void Store(T* to) const {
    to[0] = Canonical(real);
    to[1] = Canonical(imaginary);
  }

  static constexpr T Canonical(T value) {
    // NOLINTNEXTLINE(misc-redundant-expression): std::isnan is not constexpr.
    return value == value ? value : std::numeric_limits<T>::quiet_NaN();
  }

  T real;
  T imaginary;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_COMPLEX_PRODUCT_H_
