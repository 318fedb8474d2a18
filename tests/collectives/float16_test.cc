#include "pardev/collectives/float16.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "gtest/gtest.h"

namespace pardev {
namespace {

constexpr uint16_t kSign = 0x8000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T>
class SixteenBitFloatTest : public testing::Test {
 protected:
  static constexpr int kMantissaBits = std::is_same_v<T, Float16> ? 10 : 7;
  static constexpr int kBias = std::is_same_v<T, Float16> ? 15 : 127;
  static constexpr uint16_t kInfinityBits = ((2 * kBias) + 1) << kMantissaBits;

  // IEEE 754's formula. For infinity's bits it gives the power of two that
  // follows the largest value, which is where rounding puts the boundary.
  static double ValueOf(int bits) {
    const int exponent = bits >> kMantissaBits;
    const double fraction =
        std::ldexp(bits % (1 << kMantissaBits), -kMantissaBits);
    return exponent == 0 ? std::ldexp(fraction, 1 - kBias)
                         : std::ldexp(1 + fraction, exponent - kBias);
  }

  static float Widen(int bits) {
    return T{static_cast<uint16_t>(bits)}.ToFloat();
  }

  static bool RoundsTo(float value, int bits) {
    return T::FromFloat(value).bits == bits &&
           T::FromFloat(-value).bits == (bits | kSign);
  }
};

using Types = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(SixteenBitFloatTest, Types, );

TYPED_TEST(SixteenBitFloatTest, EveryFiniteValueConvertsExactly) {
  for (int bits = 0; bits < this->kInfinityBits; ++bits) {
    const auto value = static_cast<float>(this->ValueOf(bits));
    ASSERT_EQ(std::bit_cast<uint32_t>(this->Widen(bits)),
              std::bit_cast<uint32_t>(value));
    ASSERT_EQ(std::bit_cast<uint32_t>(this->Widen(bits | kSign)),
              std::bit_cast<uint32_t>(-value));
    ASSERT_TRUE(this->RoundsTo(value, bits)) << bits;
  }
}

TYPED_TEST(SixteenBitFloatTest, EveryBoundaryRoundsToNearestEven) {
  for (int bits = 0; bits < this->kInfinityBits; ++bits) {
    const auto tie =
        static_cast<float>((this->ValueOf(bits) + this->ValueOf(bits + 1)) / 2);
    ASSERT_TRUE(this->RoundsTo(std::nextafter(tie, 0.0F), bits)) << bits;
    ASSERT_TRUE(this->RoundsTo(tie, bits + (bits % 2))) << bits;
    ASSERT_TRUE(this->RoundsTo(std::nextafter(tie, kInfinity), bits + 1))
        << bits;
  }
}

TYPED_TEST(SixteenBitFloatTest, ExtremesBecomeZeroAndInfinity) {
  using Limits = std::numeric_limits<float>;
  EXPECT_TRUE(this->RoundsTo(Limits::denorm_min(), 0));
  EXPECT_TRUE(this->RoundsTo(Limits::max(), this->kInfinityBits));
  EXPECT_TRUE(this->RoundsTo(kInfinity, this->kInfinityBits));
  EXPECT_EQ(this->Widen(this->kInfinityBits), kInfinity);
  EXPECT_EQ(this->Widen(this->kInfinityBits | kSign), -kInfinity);
}

TYPED_TEST(SixteenBitFloatTest, NanStaysNan) {
  for (int bits = this->kInfinityBits + 1; bits < kSign; ++bits) {
    ASSERT_TRUE(std::isnan(this->Widen(bits))) << bits;
    ASSERT_TRUE(std::isnan(this->Widen(bits | kSign))) << bits;
  }
  // Truncating the first payload would give infinity, and rounding the second
  // would carry into the sign.
  for (int bit = 0; bit < 23; ++bit) {
    for (uint32_t nan :
         {0x7F800000U | (1U << bit), 0x7FFFFFFFU ^ (1U << bit)}) {
      const auto narrow = TypeParam::FromFloat(std::bit_cast<float>(nan));
      ASSERT_TRUE(std::isnan(narrow.ToFloat())) << nan;
    }
  }
}

}  // namespace
}  // namespace pardev
