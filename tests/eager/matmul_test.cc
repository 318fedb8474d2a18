#include <cmath>
#include <cstdint>
#include <random>
#include <stop_token>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "hosts/eager/cpu/gemm.h"
#include "hosts/eager/op_attributes.h"
#include "hwy/targets.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::cpu {
namespace {

using Floats = std::vector<float>;

Floats Product(const MatMulSizes& sizes, const Floats& a, const Floats& b) {
  Floats out(sizes.m * sizes.n, NAN);
  EXPECT_OK(Gemm(sizes, a.data(), b.data(), out.data(), {}));
  return out;
}

template <typename Distribution>
Floats Draw(int64_t count, Distribution distribution) {
  std::mt19937 random(count);
  Floats values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

// Calls `body` with each instruction set that this processor has.
template <typename Body>
void OnEveryTarget(Body body) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  for (int64_t rest = hwy::SupportedTargets(); rest != 0; rest &= rest - 1) {
    const int64_t target = rest & -rest;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(rest);
    body(target);
  }
}

// Small integers have exact sums in any order.
void ExpectExactProduct(const MatMulSizes& sizes) {
  const auto [transpose_a, transpose_b, m, k, n] = sizes;
  SCOPED_TRACE(absl::StrCat(m, "x", k, "x", n, " ", transpose_a, transpose_b));
  const Floats a = Draw(m * k, std::uniform_int_distribution(-8, 8));
  const Floats b = Draw(k * n, std::uniform_int_distribution(-9, 7));
  Floats expected(m * n);
  for (int64_t i = 0; i < m * n; ++i) {
    const float* row = &a[transpose_a ? i / n : i / n * k];
    const float* column = &b[transpose_b ? i % n * k : i % n];
    float sum = 0;
    for (int64_t p = 0; p < k; ++p) {
      sum += row[transpose_a ? p * m : p] * column[transpose_b ? p : p * n];
    }
    expected[i] = sum;
  }
  OnEveryTarget(
      [&](int64_t) { EXPECT_TRUE(Product(sizes, a, b) == expected); });
}

TEST(GemmTest, EveryEdgeOfATileAndABlockIsExact) {
  std::mt19937 random(1);
  const auto size = [&](int most) {
    return 1 + static_cast<int64_t>(random() % most);
  };
  for (const bool transpose_a : {false, true}) {
    for (const bool transpose_b : {false, true}) {
      for (int i = 0; i < 40; ++i) {
        ExpectExactProduct(
            {transpose_a, transpose_b, size(20), size(12), size(140)});
      }
      ExpectExactProduct({transpose_a, transpose_b, 13, 515, 67});
      ExpectExactProduct({transpose_a, transpose_b, 7, 1030, 259});
      ExpectExactProduct({transpose_a, transpose_b, 1027, 5, 257});
    }
  }
}

TEST(GemmTest, ARowHasTheSameBitsInAnyBatchAndWithAvx2OrAvx512) {
  constexpr int64_t kRows = 23;
  constexpr int64_t kInner = 600;
  constexpr int64_t kColumns = 90;
  const Floats a = Draw(kRows * kInner, std::normal_distribution<float>());
  const Floats b = Draw(kInner * kColumns, std::normal_distribution<float>());
  const Floats best = Product({false, false, kRows, kInner, kColumns}, a, b);
  OnEveryTarget([&](int64_t target) {
    const Floats whole = Product({false, false, kRows, kInner, kColumns}, a, b);
    if (target <= HWY_AVX2) {
      EXPECT_EQ(whole, best);
    }
    for (const int64_t rows : {1, 5, 8}) {
      EXPECT_EQ(Product({false, false, rows, kInner, kColumns},
                        {a.end() - (rows * kInner), a.end()}, b),
                Floats(whole.end() - (rows * kColumns), whole.end()));
    }
  });
}

TEST(GemmTest, StopsWhenAsked) {
  std::stop_source stop;
  stop.request_stop();
  const float x = 1;
  float out = 0;
  EXPECT_ERROR(Gemm({false, false, 1, 1, 1}, &x, &x, &out, stop.get_token()),
               kCancelled, "stop");
}

}  // namespace
}  // namespace pardev::internal::cpu
