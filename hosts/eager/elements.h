// What each op does to one element, for the kernels of every type of device.
// None has undefined behaviour or traps, whatever its arguments.

#ifndef PARDEV_HOSTS_EAGER_ELEMENTS_H_
#define PARDEV_HOSTS_EAGER_ELEMENTS_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "gpu/host_device.h"

namespace pardev::internal::elements {

// `value` in a type whose arithmetic is defined on overflow.
template <typename T>
PARDEV_HOST_DEVICE auto Wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(value);
  } else {
    return value;
  }
}

struct Add {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T a, T b) const {
    return static_cast<T>(Wrapping(a) + Wrapping(b));
  }
};

struct Sub {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T a, T b) const {
    return static_cast<T>(Wrapping(a) - Wrapping(b));
  }
};

struct Mul {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T a, T b) const {
    return static_cast<T>(Wrapping(a) * Wrapping(b));
  }
};

struct Neg {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return static_cast<T>(-Wrapping(x));
  }
};

// The kernel reports an integer division by zero.
struct Div {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      if (b == 0) return 0;
      if (b == -1) return Neg()(a);
    }
    return a / b;
  }
};

struct Square {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return Mul()(x, x);
  }
};

struct Relu {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return x < 0 ? T{0} : x;
  }
};

struct ReluGrad {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T gradient, T x) const {
    return x > 0 ? gradient : T{0};
  }
};

struct Sqrt {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return std::sqrt(x);
  }
};

struct Exp {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return std::exp(x);
  }
};

struct Log {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return std::log(x);
  }
};

struct Tanh {
  template <typename T>
  PARDEV_HOST_DEVICE T operator()(T x) const {
    return std::tanh(x);
  }
};

struct Equal {
  template <typename T>
  PARDEV_HOST_DEVICE bool operator()(T a, T b) const {
    if constexpr (std::is_arithmetic_v<T>) {
      return a == b;
    } else {
      return a.ToFloat() == b.ToFloat();
    }
  }
};

// Whether ArgMax prefers `x` to `best`, which comes before it.
template <typename T>
PARDEV_HOST_DEVICE bool Exceeds(T x, T best) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(x)) return !std::isnan(best);
  }
  return x > best;
}

// Rounds to the neighbour whose last bit is set, so that rounding the result
// again to 16 bits gives what one rounding would.
PARDEV_HOST_DEVICE inline float RoundToOdd(double x) {
  const auto nearest = static_cast<float>(x);
  if (nearest == x || std::isnan(x)) return nearest;
  const uint32_t toward_zero = std::bit_cast<uint32_t>(nearest) -
                               (std::fabs(nearest) > std::fabs(x) ? 1 : 0);
  return std::bit_cast<float>(toward_zero | 1U);
}

template <typename To, typename From>
PARDEV_HOST_DEVICE To Cast(From x) {
  if constexpr (!std::is_arithmetic_v<From>) {
    return Cast<To>(x.ToFloat());
  } else if constexpr (!std::is_arithmetic_v<To>) {
    return To::FromFloat(RoundToOdd(static_cast<double>(x)));
  } else if constexpr (std::is_same_v<To, bool>) {
    return x != From{0};
  } else if constexpr (std::is_floating_point_v<From> &&
                       std::is_integral_v<To>) {
    constexpr To kMin = std::numeric_limits<To>::min();
    constexpr To kMax = std::numeric_limits<To>::max();
    if (std::isnan(x)) return 0;
    if (x <= static_cast<From>(kMin)) return kMin;
    if (x >= static_cast<From>(kMax)) return kMax;
    return static_cast<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

template <typename T>
PARDEV_HOST_DEVICE void MomentumStep(T& weight, T& velocity, T gradient,
                                     T learning_rate, T momentum) {
  const T updated = (momentum * velocity) + gradient;
  velocity = updated;
  weight -= learning_rate * updated;
}

// Returns one example's loss, and writes its gradient to `backprop`.
template <typename T>
PARDEV_HOST_DEVICE T ExampleLoss(const T* logits, size_t classes, size_t label,
                                 T* backprop) {
  T top = logits[0];
  for (size_t i = 1; i < classes; ++i) top = std::max(top, logits[i]);
  double total = 0;
  for (size_t i = 0; i < classes; ++i) {
    backprop[i] = Exp()(logits[i] - top);
    total += backprop[i];
  }
  const auto divisor = static_cast<T>(total);
  for (size_t i = 0; i < classes; ++i) backprop[i] /= divisor;
  backprop[label] -= 1;
  return static_cast<T>(Log()(total) - (logits[label] - top));
}

// Maps random bits, as many as T has, into [low, high).
template <typename T>
PARDEV_HOST_DEVICE T Uniform(uint64_t bits, T low, T high) {
  constexpr int kDigits = std::numeric_limits<T>::digits;
  const double unit = static_cast<double>(bits >> ((8 * sizeof(T)) - kDigits)) /
                      static_cast<double>(uint64_t{1} << kDigits);
  const auto value =
      static_cast<T>(low + (unit * (double{high} - double{low})));
  return value < high ? value : std::nextafter(high, low);
}

}  // namespace pardev::internal::elements

#endif  // PARDEV_HOSTS_EAGER_ELEMENTS_H_
