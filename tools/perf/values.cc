#include "tools/perf/values.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "tools/perf/collective.h"

namespace pardev::perf {
namespace {

// At each element, this many consecutive ranks hold a value and the rest hold
// the reduction's identity. So results fit an int8 and a bfloat16, and checking
// costs the same on any number of ranks.
constexpr int kContributors = 6;
constexpr int kLargest = 100;

class Pattern {
 public:
  Pattern(const Call& call, uint64_t seed)
      : reduction_(call.of().reduction), ranks_(call.ranks()), seed_(seed) {}

  int Input(int rank, int64_t index) const {
    const uint64_t bits = Bits(index);
    if (!reduction_) return static_cast<int>(((bits >> 1) + rank) % kLargest);
    const int place = static_cast<int>(((bits >> 48) + rank) % ranks_);
    return place < kContributors ? Contribution(bits, place) : Identity();
  }

  // For a mean, the sum.
  int Reduced(int64_t index) const {
    const uint64_t bits = Bits(index);
    int result = Identity();
    for (int place = 0; place < std::min(ranks_, kContributors); ++place) {
      result = Combine(result, Contribution(bits, place));
    }
    return result;
  }

 private:
  uint64_t Bits(int64_t index) const {
    constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
    uint64_t bits = (static_cast<uint64_t>(index) + ((seed_ + 1) << 48)) * kOdd;
    bits = (bits ^ (bits >> 32)) * kOdd;
    return bits ^ (bits >> 32);
  }

  int Contribution(uint64_t bits, int place) const {
    const int byte = static_cast<int>((bits >> (8 * place)) & 0xFF);
    if (reduction_ == Reduction::kProd) return 1 + (byte % 2);
    return 1 + (byte % 20);
  }

  int Identity() const {
    if (reduction_ == Reduction::kProd) return 1;
    return reduction_ == Reduction::kMin ? kLargest : 0;
  }

  int Combine(int a, int b) const {
    if (reduction_ == Reduction::kProd) return a * b;
    if (reduction_ == Reduction::kMin) return std::min(a, b);
    return reduction_ == Reduction::kMax ? std::max(a, b) : a + b;
  }

  std::optional<Reduction> reduction_;
  int ranks_;
  uint64_t seed_;
};

template <typename T>
T Quotient(int value, int divisor) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(value / divisor);
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value) / static_cast<T>(divisor);
  } else {
    return T::FromFloat(Quotient<float>(value, divisor));
  }
}

// Adjacent positive floats are 1 apart.
template <typename T>
uint64_t Distance(const T& expected, const std::byte* actual) {
  uint64_t a = 0;
  uint64_t b = 0;
  std::memcpy(&a, &expected, sizeof(T));
  std::memcpy(&b, actual, sizeof(T));
  return std::max(a, b) - std::min(a, b);
}

}  // namespace

void FillInput(const Call& call, uint64_t seed, std::byte* input) {
  const Pattern pattern(call, seed);
  VisitDType(call.of().dtype, [&]<typename T>(T) {
    for (int64_t i = 0; i < call.input_count(); ++i) {
      const T value = Quotient<T>(pattern.Input(call.rank(), i), 1);
      std::memcpy(input + (i * sizeof(T)), &value, sizeof(T));
    }
  });
}

int64_t CountWrong(const Call& call, uint64_t seed, const std::byte* output) {
  const Pattern pattern(call, seed);
  const bool is_mean = call.of().reduction == Reduction::kMean;
  const int divisor = is_mean ? call.ranks() : 1;
  const uint64_t tolerance = is_mean && IsFloat(call.of().dtype) ? 2 : 0;
  int64_t wrong = 0;
  for (const Piece& piece : call.Output()) {
    VisitDType(call.of().dtype, [&]<typename T>(T) {
      for (int64_t i = 0; i < piece.elements.size; ++i, output += sizeof(T)) {
        const int64_t index = piece.elements.begin + i;
        const int value = piece.rank ? pattern.Input(*piece.rank, index)
                                     : pattern.Reduced(index);
        if (Distance(Quotient<T>(value, divisor), output) > tolerance) ++wrong;
      }
    });
  }
  return wrong;
}

}  // namespace pardev::perf
