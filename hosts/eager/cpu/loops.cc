// The loops are plain C++ over the shared element functions. Highway compiles
// this file once per instruction set, and the compiler vectorizes each copy.

#include "hosts/eager/cpu/loops.h"

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hosts/eager/elements.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hosts/eager/cpu/loops.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace pardev::internal::cpu::HWY_NAMESPACE {
namespace {

template <typename Element, typename T>
void Unary(const T* HWY_RESTRICT x, T* HWY_RESTRICT out, size_t size) {
  for (size_t i = 0; i < size; ++i) out[i] = Element()(x[i]);
}

template <typename Element, typename T>
void Binary(const T* HWY_RESTRICT a, const T* HWY_RESTRICT b, Repeat repeat,
            T* HWY_RESTRICT out, size_t size) {
  if (repeat == Repeat::kNeither) {
    for (size_t i = 0; i < size; ++i) out[i] = Element()(a[i], b[i]);
  } else if (repeat == Repeat::kA) {
    const T repeated = *a;
    for (size_t i = 0; i < size; ++i) out[i] = Element()(repeated, b[i]);
  } else {
    const T repeated = *b;
    for (size_t i = 0; i < size; ++i) out[i] = Element()(a[i], repeated);
  }
}

template <typename T, typename Total>
void AddTo(const T* HWY_RESTRICT x, Total* HWY_RESTRICT total, size_t size) {
  for (size_t i = 0; i < size; ++i) {
    total[i] = elements::Add()(total[i], Total{x[i]});
  }
}

// Keeps a fixed number of partial sums, whatever the width of a vector.
template <typename T>
double Sum(const T* HWY_RESTRICT x, size_t size) {
  constexpr size_t kLanes = 16;
  double total = 0;
  size_t i = 0;
  if (size >= kLanes) {
    double lanes[kLanes] = {};
    for (; i + kLanes <= size; i += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += x[i + lane];
    }
    for (const double lane : lanes) total += lane;
  }
  for (; i < size; ++i) total += x[i];
  return total;
}

template <typename T>
void FromBytes(const uint8_t* HWY_RESTRICT x, T* HWY_RESTRICT out,
               size_t size) {
  for (size_t i = 0; i < size; ++i) out[i] = elements::Cast<T>(x[i]);
}

template <typename T>
void Momentum(const T* HWY_RESTRICT gradient, T* HWY_RESTRICT weight,
              T* HWY_RESTRICT velocity, size_t size, T learning_rate,
              T momentum) {
  for (size_t i = 0; i < size; ++i) {
    elements::MomentumStep(weight[i], velocity[i], gradient[i], learning_rate,
                           momentum);
  }
}

template <typename T>
void Describe(TypedLoops<T>& loops) {
  loops.unary = {Unary<elements::Neg, T>, Unary<elements::Square, T>,
                 Unary<elements::Relu, T>};
  loops.binary = {Binary<elements::Add, T>, Binary<elements::Sub, T>,
                  Binary<elements::Mul, T>, Binary<elements::Div, T>,
                  Binary<elements::ReluGrad, T>};
  loops.add_to = AddTo<T, T>;
  if constexpr (std::is_floating_point_v<T>) {
    loops.unary[static_cast<size_t>(UnaryOp::kSqrt)] = Unary<elements::Sqrt, T>;
    loops.add_to_doubles = AddTo<T, double>;
    loops.sum = Sum<T>;
    loops.from_bytes = FromBytes<T>;
    loops.momentum = Momentum<T>;
  }
}

void DescribeAll(Loops* loops) {
  Describe(std::get<TypedLoops<float>>(*loops));
  Describe(std::get<TypedLoops<double>>(*loops));
  Describe(std::get<TypedLoops<int32_t>>(*loops));
  Describe(std::get<TypedLoops<int64_t>>(*loops));
}

}  // namespace
}  // namespace pardev::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pardev::internal::cpu {

HWY_EXPORT(DescribeAll);

const Loops& BestLoops() {
  static const Loops kLoops = [] {
    Loops loops;
    HWY_DYNAMIC_DISPATCH(DescribeAll)(&loops);
    return loops;
  }();
  return kLoops;
}

}  // namespace pardev::internal::cpu
#endif  // HWY_ONCE
