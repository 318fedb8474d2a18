#include "tests/collectives/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <limits>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/container/fixed_array.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::test {
namespace {

template <typename T>
auto Widen(T value) {
  if constexpr (std::is_class_v<T>) {
    return value.ToFloat();
  } else {
    return value;
  }
}

template <typename T, typename Wide>
T Narrow(Wide value) {
  if constexpr (std::is_class_v<T>) {
    return T::FromFloat(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

template <typename T>
T FromBits(uint64_t bits) {
  T value;
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

// The ranks share `kind`, so that special values meet each other.
template <typename T>
T RandomElement(size_t kind, uint64_t bits) {
  using Limits = std::numeric_limits<T>;
  if constexpr (std::is_same_v<T, bool>) {
    return kind % 2 == 0 ? bits % 8 == 0 : bits % 8 != 0;
  } else if constexpr (std::is_integral_v<T>) {
    const T special[] = {Limits::min(), Limits::max(), 0, static_cast<T>(-1)};
    return kind < 2 ? special[bits % 4] : static_cast<T>(bits);
  } else {
    constexpr uint64_t kSign = uint64_t{1} << ((8 * sizeof(T)) - 1);
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    constexpr double kSpecial[] = {kInfinity, -kInfinity, 0, 1, 65504, -3e38};
    switch (kind) {
      case 0:  // Zeros.
        return FromBits<T>(bits & kSign);
      case 1:  // Subnormals.
        return FromBits<T>(bits & (kSign | 0x7F));
      case 2:  // NaNs.
        return bits % 3 == 0 ? FromBits<T>(bits | ((kSign - 1) & ~0x3FU))
                             : Narrow<T>(1.0);
      case 3:
        return Narrow<T>(kSpecial[bits % std::size(kSpecial)]);
      case 4:
      case 5:
        return FromBits<T>(bits);
      default:  // From -4 to 4, where the order of a sum shows.
        return Narrow<T>(static_cast<double>(static_cast<int64_t>(bits)) *
                         0x1p-61);
    }
  }
}

template <typename T>
T ReduceFloats(Reduction reduction, absl::Span<const T> values) {
  auto result = Widen(values[0]);
  using Wide = decltype(result);
  for (T next : values.subspan(1)) {
    const Wide value = Widen(next);
    if (reduction == Reduction::kProd) {
      result *= value;
    } else if (reduction == Reduction::kSum || reduction == Reduction::kMean) {
      result += value;
    } else if (std::isnan(value) || std::isnan(result)) {
      result = std::numeric_limits<Wide>::quiet_NaN();
    } else {
      const bool less = value == result ? std::signbit(value) : value < result;
      if (less == (reduction == Reduction::kMin)) result = value;
    }
  }
  if (reduction == Reduction::kMean) result /= static_cast<Wide>(values.size());
  if (std::isnan(result)) result = std::numeric_limits<Wide>::quiet_NaN();
  return Narrow<T>(result);
}

// Works in 128 bits. The last conversion wraps, or for bool tests for nonzero.
template <typename T>
T ReduceIntegers(Reduction reduction, absl::Span<const T> values) {
  const auto widen = [](T value) { return static_cast<__int128_t>(+value); };
  __int128_t result = widen(values[0]);
  for (T next : values.subspan(1)) {
    const __int128_t value = widen(next);
    switch (reduction) {
      case Reduction::kSum:
      case Reduction::kMean:
        result += value;
        break;
      case Reduction::kProd:
        result = static_cast<uint64_t>(static_cast<__uint128_t>(result) *
                                       static_cast<__uint128_t>(value));
        break;
      case Reduction::kMin:
        result = std::min(result, value);
        break;
      case Reduction::kMax:
        result = std::max(result, value);
        break;
      case Reduction::kAnd:
        result &= value;
        break;
      case Reduction::kOr:
        result |= value;
        break;
      case Reduction::kXor:
        result ^= value;
        break;
    }
  }
  if (reduction == Reduction::kMean) result /= std::ssize(values);
  return static_cast<T>(result);
}

template <typename T>
Bytes MultiplyComplex(absl::Span<const Bytes> inputs) {
  Bytes result = inputs[0];
  for (size_t offset = 0; offset < result.size(); offset += 2 * sizeof(T)) {
    std::array<T, 2> z;
    std::memcpy(z.data(), &result[offset], sizeof(z));
    for (const Bytes& input : inputs.subspan(1)) {
      std::array<T, 2> w;
      std::memcpy(w.data(), &input[offset], sizeof(w));
      z = {(z[0] * w[0]) - (z[1] * w[1]), (z[0] * w[1]) + (z[1] * w[0])};
    }
    for (T& part : z) {
      if (std::isnan(part)) part = std::numeric_limits<T>::quiet_NaN();
    }
    std::memcpy(&result[offset], z.data(), sizeof(z));
  }
  return result;
}

}  // namespace

std::vector<Bytes> RandomInputs(DType dtype, int ranks, size_t count) {
  if (IsComplex(dtype)) return RandomInputs(RealType(dtype), ranks, 2 * count);
  if (IsFloat8(dtype)) return RandomInputs(DType::kUint8, ranks, count);
  std::vector<Bytes> inputs(ranks, Bytes(count * ElementSize(dtype), '\0'));
  std::mt19937_64 random(count);
  VisitDType(dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < count; ++i) {
      const size_t kind = random() % 16;
      for (Bytes& input : inputs) {
        const T value = RandomElement<T>(kind, random());
        std::memcpy(&input[i * sizeof(T)], &value, sizeof(T));
      }
    }
  });
  return inputs;
}

Bytes ReferenceReduce(DType dtype, Reduction reduction,
                      absl::Span<const Bytes> inputs) {
  Bytes result = inputs[0];
  if (inputs.size() == 1 || IsFloat8(dtype)) return result;
  if (IsComplex(dtype) && reduction == Reduction::kProd) {
    return dtype == DType::kComplex64 ? MultiplyComplex<float>(inputs)
                                      : MultiplyComplex<double>(inputs);
  }
  VisitDType(RealType(dtype), [&]<typename T>(T) {
    absl::FixedArray<T> values(inputs.size());
    for (size_t offset = 0; offset < result.size(); offset += sizeof(T)) {
      for (size_t rank = 0; rank < inputs.size(); ++rank) {
        std::memcpy(&values[rank], &inputs[rank][offset], sizeof(T));
      }
      T value;
      if constexpr (std::is_integral_v<T>) {
        value = ReduceIntegers<T>(reduction, values);
      } else {
        value = ReduceFloats<T>(reduction, values);
      }
      std::memcpy(&result[offset], &value, sizeof(T));
    }
  });
  return result;
}

std::vector<Reduction> ReductionsOn(DType dtype) {
  if (IsFloat8(dtype)) return {};
  if (IsComplex(dtype))
    return {Reduction::kSum, Reduction::kProd, Reduction::kMean};
  std::vector<Reduction> reductions;
  for (Reduction reduction : kReductions) {
    const bool bitwise = reduction >= Reduction::kAnd;
    if (bitwise && IsFloat(dtype)) continue;
    if (reduction == Reduction::kMean && dtype == DType::kBool) continue;
    reductions.push_back(reduction);
  }
  return reductions;
}

Bytes Inverted(ByteView bytes) {
  Bytes inverted(bytes);
  for (char& byte : inverted) byte = static_cast<char>(~byte);
  return inverted;
}

std::string FirstDifference(ByteView actual, ByteView expected) {
  if (actual == expected) return "";
  const size_t at =
      std::ranges::mismatch(actual, expected).in1 - actual.begin();
  return absl::StrCat("from byte ", at, " of ", actual.size(), ": got ",
                      absl::BytesToHexString(actual.substr(at, 8)),
                      ", expected ",
                      absl::BytesToHexString(expected.substr(at, 8)));
}

}  // namespace pardev::test
