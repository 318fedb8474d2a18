// The inner loops of the CPU kernels, compiled for each instruction set and
// chosen at run time. Every version gives the same bits.

#ifndef PARDEV_HOSTS_EAGER_CPU_LOOPS_H_
#define PARDEV_HOSTS_EAGER_CPU_LOOPS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>

namespace pardev::internal::cpu {

enum class UnaryOp : uint8_t { kNeg, kSquare, kRelu, kSqrt };
enum class BinaryOp : uint8_t { kAdd, kSub, kMul, kDiv, kReluGrad };

// Which operand of a binary loop, if any, is one element that repeats.
enum class Repeat : uint8_t { kNeither, kA, kB };

// What a loop writes overlaps nothing else that it is given.
template <typename T>
struct TypedLoops {
  // By UnaryOp and by BinaryOp. kSqrt is only for floats.
  std::array<void (*)(const T* x, T* out, size_t size), 4> unary;
  std::array<
      void (*)(const T* a, const T* b, Repeat repeat, T* out, size_t size), 5>
      binary;
  // total[i] += x[i].
  void (*add_to)(const T* x, T* total, size_t size);

  // The rest are only for floats.
  void (*add_to_doubles)(const T* x, double* total, size_t size);
  double (*sum)(const T* x, size_t size);
  void (*from_bytes)(const uint8_t* x, T* out, size_t size);
  void (*momentum)(const T* gradient, T* weight, T* velocity, size_t size,
                   T learning_rate, T momentum);
};

using Loops = std::tuple<TypedLoops<float>, TypedLoops<double>,
                         TypedLoops<int32_t>, TypedLoops<int64_t>>;

// The best for this processor.
const Loops& BestLoops();

template <typename T>
const TypedLoops<T>& LoopsOf() {
  return std::get<TypedLoops<T>>(BestLoops());
}

}  // namespace pardev::internal::cpu

#endif  // PARDEV_HOSTS_EAGER_CPU_LOOPS_H_
