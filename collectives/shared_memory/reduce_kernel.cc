// Highway compiles this file once per instruction set, and picks one at run
// time. Inputs are reduced a block at a time into a buffer on the stack, which
// is then copied to the outputs; that is what lets an output be an input.

#include "collectives/shared_memory/reduce_kernel.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/types/span.h"
#include "collectives/combine_integers.h"
#include "collectives/complex_product.h"
#include "device_thread/prefetch.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/float16.h"
#include "pardev/collectives/reduction.h"

// Targets that would only add build time: SSSE3, the refinements of AVX-512
// (all the bits below it), and SVE.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | (HWY_AVX3 - 1) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/shared_memory/reduce_kernel.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// These must follow foreach_target.h.
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace pardev::internal::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Inputs = absl::Span<const std::byte* const>;

constexpr size_t kBlockBytes = 2048;

// Reduces `count` elements, from `begin` on, to the start of `block`.
using BlockKernel = void (*)(Inputs inputs, size_t begin, size_t count,
                             std::byte* block);

template <typename T>
HWY_INLINE const T* At(const std::byte* bytes, size_t index) {
  return reinterpret_cast<const T*>(bytes) + index;
}

HWY_INLINE size_t BytesToNextLine(const void* address) {
  return -reinterpret_cast<uintptr_t>(address) % kCacheLine;
}

// A format says how a floating-point type is stored, and in which wide type it
// is reduced. Highway's own 16-bit conversions are not IEEE on every target.
template <typename T>
struct Format {
  using Stored = T;
  using Wide = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> Narrow(D /*d*/, hn::Vec<D> value) {
    return value;
  }
};

template <class D>
HWY_INLINE hn::Vec<D> LoadHalves(D d, const uint16_t* from) {
  return hn::PromoteTo(d, hn::LoadU(hn::Rebind<uint16_t, D>(), from));
}

template <class D>
HWY_INLINE auto ToHalves(D /*d*/, hn::Vec<D> value) {
  const auto in_range = hn::BitCast(hn::RebindToSigned<D>(), value);
  return hn::DemoteTo(hn::Rebind<uint16_t, D>(), in_range);
}

// Drops the low bits, rounding to nearest, ties to even.
template <int kBits, class D>
HWY_INLINE hn::Vec<D> ShiftRounding(D d, hn::Vec<D> value) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(value), hn::Set(d, 1U));
  const auto bias = hn::Add(hn::Set(d, (1U << (kBits - 1)) - 1), odd);
  return hn::ShiftRight<kBits>(hn::Add(value, bias));
}

template <>
struct Format<BFloat16> {
  using Stored = uint16_t;
  using Wide = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const uint16_t* from) {
    const hn::RebindToUnsigned<D> du;
    return hn::BitCast(d, hn::ShiftLeft<16>(LoadHalves(du, from)));
  }
  // A NaN must be the canonical one, which rounding leaves alone.
  template <class D>
  static HWY_INLINE auto Narrow(D /*d*/, hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    return ToHalves(du, ShiftRounding<16>(du, hn::BitCast(du, value)));
  }
};

template <>
struct Format<Float16> {
  using Stored = uint16_t;
  using Wide = float;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const uint16_t* from) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), from);
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
  }
  template <class D>
  static HWY_INLINE auto Narrow(D /*d*/, hn::Vec<D> value) {
    const auto narrow = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value);
    return hn::BitCast(hn::Rebind<uint16_t, D>(), narrow);
  }
#else
  // These follow float16.cc, lane by lane.
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;

  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const uint16_t* from) {
    const hn::RebindToUnsigned<D> du;
    const hn::RebindToSigned<D> di;
    const auto bits = LoadHalves(du, from);
    const auto magnitude = hn::And(bits, hn::Set(du, 0x7FFFU));
    const auto steps = hn::ConvertTo(d, hn::BitCast(di, magnitude));
    const auto shifted = hn::ShiftLeft<13>(magnitude);
    auto wide = hn::BitCast(d, hn::Add(shifted, hn::Set(du, kBiasDifference)));
    wide = hn::IfThenElse(hn::Lt(steps, hn::Set(d, float{0x400})),
                          hn::Mul(steps, hn::Set(d, 0x1p-24F)), wide);
    wide = hn::IfThenElse(hn::Ge(steps, hn::Set(d, float{0x7C00})),
                          hn::Or(hn::BitCast(d, shifted), hn::Inf(d)), wide);
    const auto sign = hn::ShiftLeft<16>(hn::Xor(bits, magnitude));
    return hn::Or(wide, hn::BitCast(d, sign));
  }
  template <class D>
  static HWY_INLINE auto Narrow(D d, hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    const auto magnitude = hn::Abs(value);
    const auto half = hn::Set(d, 0.5F);
    const auto normal = ShiftRounding<13>(
        du, hn::Sub(hn::BitCast(du, magnitude), hn::Set(du, kBiasDifference)));
    const auto subnormal = hn::Sub(hn::BitCast(du, hn::Add(magnitude, half)),
                                   hn::BitCast(du, half));
    auto bits = hn::IfThenElse(
        hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, 0x1p-14F))), subnormal,
        normal);
    bits = hn::IfThenElse(
        hn::RebindMask(du, hn::Ge(magnitude, hn::Set(d, 0x1p16F))),
        hn::Set(du, 0x7C00U), bits);
    bits = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)),
                          hn::Set(du, 0x7E00U), bits);
    const auto sign = hn::BitCast(du, hn::Xor(value, magnitude));
    return ToHalves(du, hn::Or(bits, hn::ShiftRight<16>(sign)));
  }
#endif
};

// IEEE 754's minimum. Where neither value is less, their bits together are -0
// for two different zeros, and a NaN if either is one.
template <class V>
HWY_INLINE V Minimum(V a, V b) {
  return hn::IfThenElse(hn::Lt(a, b), a,
                        hn::IfThenElse(hn::Lt(b, a), b, hn::Or(a, b)));
}

template <Reduction kReduction, class V>
HWY_INLINE V CombineFloats(V a, V b) {
  if constexpr (kReduction == Reduction::kProd) {
    return hn::Mul(a, b);
  } else if constexpr (kReduction == Reduction::kMin) {
    return Minimum(a, b);
  } else if constexpr (kReduction == Reduction::kMax) {
    return hn::Neg(Minimum(hn::Neg(a), hn::Neg(b)));
  } else {
    return hn::Add(a, b);
  }
}

// Which payload a NaN carries depends on the processor and on the order that
// the compiler gave the operands, so all are replaced by one.
template <class D>
HWY_INLINE hn::Vec<D> Canonical(D d, hn::Vec<D> value) {
  const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
  return hn::IfThenElse(hn::Eq(value, value), value, nan);
}

template <class F, Reduction kReduction, class D>
HWY_INLINE void Finish(D d, hn::Vec<D> value, size_t inputs,
                       typename F::Stored* to) {
  if constexpr (kReduction == Reduction::kMean) {
    value = hn::Div(value, hn::Set(d, static_cast<hn::TFromD<D>>(inputs)));
  }
  hn::StoreU(F::Narrow(d, Canonical(d, value)),
             hn::Rebind<typename F::Stored, D>(), to);
}

template <typename T, Reduction kReduction>
void ReduceFloats(Inputs inputs, size_t begin, size_t count, std::byte* block) {
  using F = Format<T>;
  using Stored = typename F::Stored;
  auto* result = reinterpret_cast<Stored*>(block);
  const hn::ScalableTag<typename F::Wide> d;
  const size_t lanes = hn::Lanes(d);
  size_t i = 0;
  for (; i + (4 * lanes) <= count; i += 4 * lanes) {
    const auto* from = At<Stored>(inputs[0], begin + i);
    auto v0 = F::Load(d, from);
    auto v1 = F::Load(d, from + lanes);
    auto v2 = F::Load(d, from + (2 * lanes));
    auto v3 = F::Load(d, from + (3 * lanes));
    for (size_t input = 1; input < inputs.size(); ++input) {
      from = At<Stored>(inputs[input], begin + i);
      v0 = CombineFloats<kReduction>(v0, F::Load(d, from));
      v1 = CombineFloats<kReduction>(v1, F::Load(d, from + lanes));
      v2 = CombineFloats<kReduction>(v2, F::Load(d, from + (2 * lanes)));
      v3 = CombineFloats<kReduction>(v3, F::Load(d, from + (3 * lanes)));
    }
    Finish<F, kReduction>(d, v0, inputs.size(), result + i);
    Finish<F, kReduction>(d, v1, inputs.size(), result + i + lanes);
    Finish<F, kReduction>(d, v2, inputs.size(), result + i + (2 * lanes));
    Finish<F, kReduction>(d, v3, inputs.size(), result + i + (3 * lanes));
  }
  const hn::CappedTag<typename F::Wide, 1> one;
  for (; i < count; ++i) {
    auto value = F::Load(one, At<Stored>(inputs[0], begin + i));
    for (size_t input = 1; input < inputs.size(); ++input) {
      value = CombineFloats<kReduction>(
          value, F::Load(one, At<Stored>(inputs[input], begin + i)));
    }
    Finish<F, kReduction>(one, value, inputs.size(), result + i);
  }
}

template <typename T>
BlockKernel FloatKernel(Reduction reduction) {
  switch (reduction) {
    case Reduction::kProd:
      return ReduceFloats<T, Reduction::kProd>;
    case Reduction::kMin:
      return ReduceFloats<T, Reduction::kMin>;
    case Reduction::kMax:
      return ReduceFloats<T, Reduction::kMax>;
    case Reduction::kMean:
      return ReduceFloats<T, Reduction::kMean>;
    default:
      return ReduceFloats<T, Reduction::kSum>;
  }
}

// Highway lacks some integer operations, so the compiler vectorizes these.
// T is unsigned, so that it wraps, except for min and max.
template <typename T, Reduction kReduction>
void ReduceIntegers(Inputs inputs, size_t begin, size_t count,
                    std::byte* block) {
  T* HWY_RESTRICT result = reinterpret_cast<T*>(block);
  std::memcpy(result, At<T>(inputs[0], begin), count * sizeof(T));
  for (const std::byte* input : inputs.subspan(1)) {
    const T* HWY_RESTRICT from = At<T>(input, begin);
    for (size_t i = 0; i < count; ++i) {
      result[i] = CombineIntegers<kReduction>(result[i], from[i]);
    }
  }
}

template <typename T>
void AverageIntegers(Inputs inputs, size_t begin, size_t count,
                     std::byte* block) {
  using Sum = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;
  auto* result = reinterpret_cast<T*>(block);
  for (size_t i = 0; i < count; ++i) {
    Sum sum = 0;
    for (const std::byte* input : inputs) sum += *At<T>(input, begin + i);
    result[i] = static_cast<T>(sum / static_cast<Sum>(inputs.size()));
  }
}

template <typename T>
BlockKernel IntegerKernel(Reduction reduction) {
  using Unsigned = std::make_unsigned_t<T>;
  switch (reduction) {
    case Reduction::kSum:
      return ReduceIntegers<Unsigned, Reduction::kSum>;
    case Reduction::kProd:
      return ReduceIntegers<Unsigned, Reduction::kProd>;
    case Reduction::kMin:
      return ReduceIntegers<T, Reduction::kMin>;
    case Reduction::kMax:
      return ReduceIntegers<T, Reduction::kMax>;
    case Reduction::kMean:
      return AverageIntegers<T>;
    case Reduction::kAnd:
      return ReduceIntegers<Unsigned, Reduction::kAnd>;
    case Reduction::kOr:
      return ReduceIntegers<Unsigned, Reduction::kOr>;
    default:
      return ReduceIntegers<Unsigned, Reduction::kXor>;
  }
}

template <typename T>
void MultiplyComplex(Inputs inputs, size_t begin, size_t count,
                     std::byte* block) {
  for (size_t i = 0; i < count; ++i) {
    const T* first = At<T>(inputs[0], 2 * (begin + i));
    ComplexProduct<T> product = {first[0], first[1]};
    for (const std::byte* input : inputs.subspan(1)) {
      product.Multiply(At<T>(input, 2 * (begin + i)));
    }
    product.Store(reinterpret_cast<T*>(block) + (2 * i));
  }
}

BlockKernel SelectKernel(DType dtype, Reduction reduction) {
  if (dtype == DType::kComplex64) return MultiplyComplex<float>;
  if (dtype == DType::kComplex128) return MultiplyComplex<double>;
  return VisitDType(dtype, [reduction]<typename T>(T) -> BlockKernel {
    if constexpr (std::is_same_v<T, bool>) {
      // On 0 and 1 only the sum differs from an integer's.
      return IntegerKernel<uint8_t>(
          reduction == Reduction::kSum ? Reduction::kOr : reduction);
    } else if constexpr (std::is_integral_v<T>) {
      return IntegerKernel<T>(reduction);
    } else {
      return FloatKernel<T>(reduction);
    }
  });
}

// A memcpy that writes whole cache lines straight to memory.
void StreamBytes(std::byte* to, const std::byte* from, size_t size) {
  const hn::CappedTag<uint8_t, kCacheLine> d;
  const size_t head = std::min(size, BytesToNextLine(to));
  const size_t end = size - ((size - head) % kCacheLine);
  std::memcpy(to, from, head);
  for (size_t i = head; i < end; i += hn::Lanes(d)) {
    hn::Stream(hn::LoadU(d, At<uint8_t>(from, i)), d,
               reinterpret_cast<uint8_t*>(to + i));
  }
  std::memcpy(to + end, from + end, size - end);
}

void Distribute(const std::byte* from, size_t offset, size_t size,
                const ReduceArguments& arguments) {
  for (std::byte* output : arguments.outputs) {
    if (output + offset == from) continue;
    if (arguments.bypass_cache) {
      StreamBytes(output + offset, from, size);
    } else {
      std::memcpy(output + offset, from, size);
    }
  }
}

void ReduceInBlocks(const ReduceArguments& arguments) {
  const BlockKernel kernel = SelectKernel(arguments.dtype, arguments.reduction);
  const size_t element = ElementSize(arguments.dtype);
  alignas(kCacheLine) std::byte block[kBlockBytes];
  for (size_t begin = 0; begin < arguments.count;) {
    // Blocks end where a cache line of the first output does.
    const size_t offset = begin * element;
    const size_t skew =
        reinterpret_cast<uintptr_t>(arguments.outputs[0] + offset) % kCacheLine;
    const size_t count =
        std::min(arguments.count - begin, (kBlockBytes - skew) / element);
    kernel(arguments.inputs, begin, count, block);
    Distribute(block, offset, count * element, arguments);
    begin += count;
  }
}

// The sum or mean of two inputs of floats, into one or two outputs: the most
// common call, which skips the block.
template <typename T, bool kMean>
class PairSum {
 public:
  explicit PairSum(const ReduceArguments& arguments)
      : a_(At<Stored>(arguments.inputs[0], 0)),
        b_(At<Stored>(arguments.inputs[1], 0)),
        first_(reinterpret_cast<Stored*>(arguments.outputs.front())),
        last_(reinterpret_cast<Stored*>(arguments.outputs.back())) {}

  HWY_INLINE void Run(size_t count, bool bypass_cache) const {
    const size_t head = std::min(count, BytesToNextLine(first_) / sizeof(T));
    const size_t end = count - ((count - head) % kPerLine);
    Elements(0, head);
    if (!bypass_cache) {
      Lines<false, false>(head, end);
    } else if (BytesToNextLine(first_) == BytesToNextLine(last_)) {
      Lines<true, true>(head, end);
    } else {
      Lines<true, false>(head, end);
    }
    Elements(end, count);
  }

 private:
  using F = Format<T>;
  using Stored = typename F::Stored;
  using Wide = typename F::Wide;

  static constexpr size_t kPerLine = kCacheLine / sizeof(T);
  // How early inputs that are not in the cache are fetched. The processor's own
  // prefetcher stops at each page's end.
  static constexpr size_t kAhead = 16 * kPerLine;

  template <class D>
  static HWY_INLINE hn::Vec<D> Sum(D d, hn::Vec<D> a, hn::Vec<D> b) {
    auto sum = hn::Add(a, b);
    if constexpr (kMean) sum = hn::Mul(sum, hn::Set(d, Wide{0.5}));
    return Canonical(d, sum);
  }

  // A vector of results, from element `i` on.
  template <class D>
  HWY_INLINE auto Results(D d, size_t i) const {
    return F::Narrow(d, Sum(d, F::Load(d, a_ + i), F::Load(d, b_ + i)));
  }

  // Twice as many for bfloat16, whose even and odd elements are each the high
  // half of a float but for a shift or a mask. That saves all shuffles.
  template <class D>
  HWY_INLINE auto PairedResults(D d, size_t i) const {
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<uint16_t, D> halves;
    const auto a = hn::BitCast(du, hn::LoadU(halves, a_ + i));
    const auto b = hn::BitCast(du, hn::LoadU(halves, b_ + i));
    const auto high = hn::Set(du, 0xFFFF0000U);
    const auto even = Sum(d, hn::BitCast(d, hn::ShiftLeft<16>(a)),
                          hn::BitCast(d, hn::ShiftLeft<16>(b)));
    const auto odd = Sum(d, hn::BitCast(d, hn::And(a, high)),
                         hn::BitCast(d, hn::And(b, high)));
    return hn::BitCast(
        halves,
        hn::Or(ShiftRounding<16>(du, hn::BitCast(du, even)),
               hn::ShiftLeft<16>(ShiftRounding<16>(du, hn::BitCast(du, odd)))));
  }

  // As many results as fill a vector of the width of `d`.
  template <class D>
  HWY_INLINE auto FullResults(D d, size_t i) const {
    if constexpr (sizeof(T) == sizeof(Wide) || HWY_TARGET == HWY_SCALAR) {
      return Results(d, i);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return PairedResults(d, i);
    } else {
      // Unqualified, since the scalar target lacks it.
      return Combine(hn::Repartition<Stored, D>(), Results(d, i + hn::Lanes(d)),
                     Results(d, i));
    }
  }

  template <bool kStream, class V>
  static HWY_INLINE void Put(V value, Stored* to) {
    // A streaming store writes at least 16 bytes.
    if constexpr (kStream && hn::MaxLanes(hn::DFromV<V>()) * sizeof(T) >= 16) {
      hn::Stream(value, hn::DFromV<V>(), to);
    } else {
      hn::StoreU(value, hn::DFromV<V>(), to);
    }
  }

  // Returns how many elements it has written.
  template <bool kStreamFirst, bool kStreamLast, class V>
  HWY_INLINE size_t Write(V results, size_t i) const {
    Put<kStreamFirst>(results, first_ + i);
    if (last_ != first_) Put<kStreamLast>(results, last_ + i);
    return hn::Lanes(hn::DFromV<V>());
  }

  HWY_INLINE void Elements(size_t begin, size_t end) const {
    for (size_t i = begin; i < end; ++i) {
      Write<false, false>(Results(hn::CappedTag<Wide, 1>(), i), i);
    }
  }

  template <bool kStreamFirst, bool kStreamLast>
  HWY_INLINE void Lines(size_t begin, size_t end) const {
    const hn::CappedTag<Wide, kCacheLine / sizeof(Wide)> d;
    const PairSum self = *this;  // Which no store can change.
    for (size_t line = begin; line < end; line += kPerLine) {
      if (kStreamFirst && line + kAhead < end) {
        __builtin_prefetch(self.a_ + line + kAhead);
        __builtin_prefetch(self.b_ + line + kAhead);
      }
      for (size_t i = 0; i < kPerLine;) {
        i += self.Write<kStreamFirst, kStreamLast>(
            self.FullResults(d, line + i), line + i);
      }
    }
  }

  const Stored* a_;
  const Stored* b_;
  Stored* first_;
  Stored* last_;
};

template <typename T>
void SumPair(const ReduceArguments& arguments) {
  if (arguments.reduction == Reduction::kMean) {
    PairSum<T, true>(arguments).Run(arguments.count, arguments.bypass_cache);
  } else {
    PairSum<T, false>(arguments).Run(arguments.count, arguments.bypass_cache);
  }
}

}  // namespace

void ReduceOnTarget(const ReduceArguments& arguments) {
  const bool is_pair = arguments.inputs.size() == 2 &&
                       arguments.outputs.size() <= 2 &&
                       (arguments.reduction == Reduction::kSum ||
                        arguments.reduction == Reduction::kMean);
  if (is_pair && arguments.dtype == DType::kFloat32) {
    SumPair<float>(arguments);
  } else if (is_pair && arguments.dtype == DType::kBFloat16) {
    SumPair<BFloat16>(arguments);
  } else if (is_pair && arguments.dtype == DType::kFloat16) {
    SumPair<Float16>(arguments);
  } else if (arguments.inputs.size() == 1) {
    Distribute(arguments.inputs[0], 0,
               arguments.count * ElementSize(arguments.dtype), arguments);
  } else {
    ReduceInBlocks(arguments);
  }
  // Later stores, which publish the outputs, would overtake streaming ones.
  if (arguments.bypass_cache) hwy::FlushStream();
}

}  // namespace pardev::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pardev::internal {

HWY_EXPORT(ReduceOnTarget);

void ReduceElements(const ReduceArguments& arguments) {
  if (arguments.count == 0 || arguments.outputs.empty()) return;
  if (IsComplex(arguments.dtype)) {
    HWY_DYNAMIC_DISPATCH(ReduceOnTarget)(arguments.ByParts());
  } else {
    HWY_DYNAMIC_DISPATCH(ReduceOnTarget)(arguments);
  }
}

}  // namespace pardev::internal
#endif  // HWY_ONCE
