#include "pardev/hosts/eager/ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

extern "C" int omp_get_max_threads();            // NOLINT
extern "C" void omp_set_num_threads(int count);  // NOLINT

namespace pardev::testing {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int32_t kMin32 = std::numeric_limits<int32_t>::min();
constexpr int32_t kMax32 = std::numeric_limits<int32_t>::max();
constexpr int64_t kMax64 = std::numeric_limits<int64_t>::max();
constexpr DType kArithmetic[] = {DType::kFloat32, DType::kFloat64,
                                 DType::kInt32, DType::kInt64};

// The position in a tensor of `part` that broadcasts to `position` in `whole`.
int64_t Source(int64_t position, const Shape& whole, const Shape& part) {
  int64_t result = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= part.size(); ++back) {
    const int64_t size = part[part.size() - back];
    result += position % whole[whole.size() - back] % size * stride;
    position /= whole[whole.size() - back];
    stride *= size;
  }
  return result;
}

class OpsTest : public EagerTest {
 protected:
  // Small nonzero integers, with which every type's arithmetic is exact.
  std::vector<double> Draw(const Shape& shape) {
    std::vector<double> values(Must(ElementCount(shape)));
    for (double& value : values) {
      value = static_cast<double>(1 + (random_() % 9)) *
              (random_() % 2 == 0 ? 1 : -1);
    }
    return values;
  }

  Tensor As(DType dtype, const std::vector<double>& values,
            const Shape& shape) {
    return Must(ops::Cast(cpu_, Make<double>(values, shape), dtype));
  }

  void Expect(const absl::StatusOr<Tensor>& result, DType dtype,
              const Shape& shape, const std::vector<double>& values) {
    ASSERT_OK(result);
    EXPECT_EQ((*result)->dtype(), dtype);
    const Tensor rounded = As(dtype, values, shape);
    EXPECT_TRUE(Is<double>(ops::Cast(cpu_, *result, DType::kFloat64), shape,
                           Must(ToVector<double>(Must(
                               ops::Cast(cpu_, rounded, DType::kFloat64))))));
  }

  Device& cpu_ = *cpu0_;
  std::mt19937 random_{1};
};

TEST_F(OpsTest, BinaryOpsBroadcast) {
  const std::pair<const char*, std::function<double(double, double)>>
      binary_ops[] = {{"Add", std::plus()},
                      {"Sub", std::minus()},
                      {"Mul", std::multiplies()},
                      {"Div", std::divides()},
                      {"Equal", std::equal_to()}};
  // Two shapes, and what they broadcast to.
  const std::array<Shape, 3> cases[] = {
      {{{}, {}, {}}},
      {{{131}, {131}, {131}}},
      {{{67}, {}, {67}}},
      {{{1, 1}, {5}, {1, 5}}},
      {{{3, 37}, {37}, {3, 37}}},
      {{{3, 1}, {1, 4}, {3, 4}}},
      {{{2, 1, 3, 1, 2}, {4, 3, 5, 1}, {2, 4, 3, 5, 2}}},
      {{{2, 3, 4, 5}, {2, 3, 1, 1}, {2, 3, 4, 5}}},
      {{{0, 3}, {3}, {0, 3}}},
      {{{2, 1}, {0}, {2, 0}}}};
  for (auto [a_shape, b_shape, shape] : cases) {
    for (int order = 0; order < 2; ++order) {
      std::swap(a_shape, b_shape);
      const std::vector<double> a = Draw(a_shape);
      const std::vector<double> b = Draw(b_shape);
      for (const auto& [name, reference] : binary_ops) {
        SCOPED_TRACE(name + ShapeString(a_shape) + ShapeString(b_shape));
        std::vector<double> expected(Must(ElementCount(shape)));
        for (int64_t i = 0; i < std::ssize(expected); ++i) {
          expected[i] = reference(a[Source(i, shape, a_shape)],
                                  b[Source(i, shape, b_shape)]);
        }
        for (const DType dtype : kArithmetic) {
          Expect(cpu_.ExecuteOne(
                     {name}, {As(dtype, a, a_shape), As(dtype, b, b_shape)}),
                 std::string(name) == "Equal" ? DType::kBool : dtype, shape,
                 expected);
        }
      }
    }
  }
}

TEST_F(OpsTest, WrappersKeepTheOrderOfTheirInputs) {
  EXPECT_TRUE(Is(ops::Add(cpu_, Scalar(6), Scalar(2)), {}, {8}));
  EXPECT_TRUE(Is(ops::Sub(cpu_, Scalar(6), Scalar(2)), {}, {4}));
  EXPECT_TRUE(Is(ops::Mul(cpu_, Scalar(6), Scalar(2)), {}, {12}));
  EXPECT_TRUE(Is(ops::Div(cpu_, Scalar(6), Scalar(2)), {}, {3}));
  EXPECT_TRUE(
      Is<bool>(ops::Equal(cpu_, Scalar(kNaN), Scalar(kNaN)), {}, {false}));
}

TEST_F(OpsTest, UnaryOps) {
  for (const Shape& shape : {Shape{}, Shape{3, 45}, Shape{0}}) {
    const std::vector<double> x = Draw(shape);
    const std::vector<double> gradient = Draw(shape);
    std::vector<double> negated, squared, rectified, masked;  // NOLINT
    for (size_t i = 0; i < x.size(); ++i) {
      negated.push_back(-x[i]);
      squared.push_back(x[i] * x[i]);
      rectified.push_back(std::max(x[i], 0.0));
      masked.push_back(x[i] > 0 ? gradient[i] : 0);
    }
    for (const DType dtype : kArithmetic) {
      const Tensor input = As(dtype, x, shape);
      Expect(ops::Neg(cpu_, input), dtype, shape, negated);
      Expect(ops::Square(cpu_, input), dtype, shape, squared);
      Expect(ops::Relu(cpu_, input), dtype, shape, rectified);
      Expect(ops::ReluGrad(cpu_, As(dtype, gradient, shape), input), dtype,
             shape, masked);
    }
  }
  EXPECT_TRUE(
      std::isnan(Must(ToScalar<float>(Must(ops::Relu(cpu_, Scalar(kNaN)))))));
}

TEST_F(OpsTest, FloatFunctions) {
  const auto at = [&](auto op, double x) {
    return Must(ToScalar<double>(Must(op(cpu_, Scalar<double>(x)))));
  };
  EXPECT_DOUBLE_EQ(at(ops::Sqrt, 2), std::numbers::sqrt2);
  EXPECT_DOUBLE_EQ(at(ops::Exp, 1), std::numbers::e);
  EXPECT_DOUBLE_EQ(at(ops::Log, 2), std::numbers::ln2);
  EXPECT_DOUBLE_EQ(at(ops::Tanh, std::numbers::ln2), 0.6);
  EXPECT_TRUE(std::isnan(at(ops::Sqrt, -1)));
  EXPECT_TRUE(Is(ops::Sqrt(cpu_, Make({0, 9}, {2})), {2}, {0, 3}));
  EXPECT_TRUE(Is(ops::Exp(cpu_, Make({-kInfinity, 0, 200}, {3})), {3},
                 {0, 1, kInfinity}));
  EXPECT_TRUE(Is(ops::Log(cpu_, Make({0, 1}, {2})), {2}, {-kInfinity, 0}));
  EXPECT_TRUE(Is(ops::Tanh(cpu_, Make({-100, 0}, {2})), {2}, {-1, 0}));
  EXPECT_ERROR(ops::Exp(cpu_, Scalar<int32_t>(1)), kInvalidArgument,
               "Exp on CPU:0", "int32");
}

TEST_F(OpsTest, IntegersWrapAndNeverTrap) {
  const Tensor min = Scalar<int32_t>(kMin32);
  const Tensor minus_one = Scalar<int32_t>(-1);
  EXPECT_TRUE(Is<int32_t>(ops::Add(cpu_, min, minus_one), {}, {kMax32}));
  EXPECT_TRUE(Is<int32_t>(ops::Div(cpu_, min, minus_one), {}, {kMin32}));
  EXPECT_TRUE(Is<int32_t>(ops::Neg(cpu_, min), {}, {kMin32}));
  EXPECT_TRUE(Is<int32_t>(ops::Square(cpu_, min), {}, {0}));
  EXPECT_ERROR(ops::Div(cpu_, min, Make<int32_t>({1, 0}, {2})),
               kInvalidArgument, "division by zero");
  EXPECT_TRUE(Is(ops::Div(cpu_, Scalar(1), Scalar(0)), {}, {kInfinity}));
  const Tensor large = Make<int64_t>({kMax64, kMax64}, {2});
  EXPECT_TRUE(Is<int64_t>(ops::Sum(cpu_, large), {}, {-2}));
  EXPECT_TRUE(Is<int64_t>(ops::Mean(cpu_, large), {}, {kMax64}));
}

TEST_F(OpsTest, CastsBetweenAllTypes) {
  for (const DType from : kDataTypes) {
    const Tensor x = As(from, {0, 1, 100}, {3});
    for (const DType to : kDataTypes) {
      const double last = from == DType::kBool || to == DType::kBool ? 1 : 100;
      const Tensor y = Must(ops::Cast(cpu_, x, to));
      EXPECT_EQ(y->dtype(), to);
      EXPECT_TRUE(
          Is<double>(ops::Cast(cpu_, y, DType::kFloat64), {3}, {0, 1, last}));
    }
  }
  std::vector<uint8_t> bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  EXPECT_TRUE(Is(ops::Cast(cpu_, Make<uint8_t>(bytes, {256}), DType::kFloat32),
                 {256}, {bytes.begin(), bytes.end()}));
  EXPECT_ERROR(ops::Cast(cpu_, Scalar(1), DType::kResource), kInvalidArgument,
               "resource");
}

TEST_F(OpsTest, CastsSaturateAndRoundOnce) {
  const Tensor x = Make({kNaN, kInfinity, -1e20F, -1.9F, 2147483648.0F}, {5});
  EXPECT_TRUE(Is<int32_t>(ops::Cast(cpu_, x, DType::kInt32), {5},
                          {0, kMax32, kMin32, -1, kMax32}));
  EXPECT_TRUE(
      Is<uint8_t>(ops::Cast(cpu_, x, DType::kUint8), {5}, {0, 255, 0, 0, 255}));
  // As a float32, this would be a tie, and round down to 2048.
  const Tensor half = As(DType::kFloat16, {2049.00000001}, {});
  EXPECT_TRUE(Is(ops::Cast(cpu_, half, DType::kFloat32), {}, {2050}));
  const Tensor flags = Must(
      cpu_.CopyFromHost({DType::kBool, {2}}, {std::byte{0}, std::byte{255}}));
  EXPECT_TRUE(Is(ops::Cast(cpu_, flags, DType::kFloat32), {2}, {0, 1}));
}

TEST_F(OpsTest, MatMul) {
  const std::array<int64_t, 3> sizes[] = {{1, 1, 1},    {1, 7, 5}, {5, 7, 1},
                                          {19, 33, 21}, {2, 0, 3}, {0, 2, 3}};
  for (const auto& [m, k, n] : sizes) {
    for (int variant = 0; variant < 4; ++variant) {
      const bool flip_a = variant % 2 == 1;
      const bool flip_b = variant >= 2;
      const Shape a_shape = flip_a ? Shape{k, m} : Shape{m, k};
      const Shape b_shape = flip_b ? Shape{n, k} : Shape{k, n};
      const std::vector<double> a = Draw(a_shape);
      const std::vector<double> b = Draw(b_shape);
      std::vector<double> expected(m * n);
      for (int64_t at = 0; at < m * n; ++at) {
        for (int64_t i = 0; i < k; ++i) {
          expected[at] += a[flip_a ? (i * m) + (at / n) : (at / n * k) + i] *
                          b[flip_b ? (at % n * k) + i : (i * n) + (at % n)];
        }
      }
      for (const DType dtype : kArithmetic) {
        Expect(ops::MatMul(cpu_, As(dtype, a, a_shape), As(dtype, b, b_shape),
                           flip_a, flip_b),
               dtype, {m, n}, expected);
      }
    }
  }
  const Tensor row = Make({1, 2}, {1, 2});
  EXPECT_ERROR(ops::MatMul(cpu_, row, row), kInvalidArgument, "float32[1, 2]",
               "inner dimensions");
  EXPECT_ERROR(ops::MatMul(cpu_, row, Scalar(1)), kInvalidArgument, "matrices");
}

TEST_F(OpsTest, MatMulKeepsTheUsersThreadCount) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(5);
  EXPECT_TRUE(
      Is(ops::MatMul(cpu_, Make({2}, {1, 1}), Make({3}, {1, 1})), {1, 1}, {6}));
  EXPECT_EQ(omp_get_max_threads(), 5);
  omp_set_num_threads(before);
}

TEST_F(OpsTest, ReductionsAndTheirGradientsOverEverySetOfAxes) {
  const Shape shape = {3, 1, 2, 37};
  const std::vector<double> x = Draw(shape);
  for (unsigned mask = 0; mask < 16; ++mask) {
    Shape axes, kept, dropped;  // NOLINT
    for (int axis = 0; axis < 4; ++axis) {
      const bool reduced = (mask >> axis) % 2 == 1;
      (reduced ? axes : dropped).push_back(reduced ? axis - 4 : shape[axis]);
      kept.push_back(reduced ? 1 : shape[axis]);
    }
    SCOPED_TRACE(ShapeString(axes));
    std::vector<double> sums(Must(ElementCount(kept)));
    const double count =
        static_cast<double>(x.size()) / static_cast<double>(sums.size());
    const std::vector<double> gradient = Draw(kept);
    std::vector<double> spread;
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      sums[Source(i, shape, kept)] += x[i];
      spread.push_back(gradient[Source(i, shape, kept)]);
    }
    const auto divided = [count](std::vector<double> values) {
      for (double& value : values) value /= count;
      return values;
    };
    for (const DType dtype : kArithmetic) {
      const Tensor input = As(dtype, x, shape);
      Expect(ops::Sum(cpu_, input, axes), dtype, dropped, sums);
      Expect(ops::Mean(cpu_, input, axes, true), dtype, kept, divided(sums));
      Expect(ops::SumLike(cpu_, input, As(dtype, sums, kept)), dtype, kept,
             sums);
      Expect(ops::SumGrad(cpu_, As(dtype, gradient, dropped), input, axes),
             dtype, shape, spread);
      if (!IsFloat(dtype)) continue;
      Expect(ops::MeanGrad(cpu_, As(dtype, gradient, kept), input, axes), dtype,
             shape, divided(spread));
    }
  }
}

TEST_F(OpsTest, ReductionEdges) {
  const Tensor x = Make({1, 2, 3, 4}, {2, 2});
  EXPECT_TRUE(Is(ops::Mean(cpu_, x), {}, {2.5}));
  EXPECT_TRUE(Is(ops::SumLike(cpu_, x, Make({0, 0}, {2})), {2}, {4, 6}));
  EXPECT_TRUE(Is(ops::SumGrad(cpu_, Scalar(2), x), {2, 2}, {2, 2, 2, 2}));
  EXPECT_TRUE(Is(ops::MeanGrad(cpu_, Scalar(2), x), {2, 2}, {.5, .5, .5, .5}));
  EXPECT_TRUE(Is(ops::Sum(cpu_, Make({1e8, 1, -1e8, 1}, {4})), {}, {2}));
  const Tensor empty = Make({}, {0, 2});
  EXPECT_TRUE(Is(ops::Sum(cpu_, empty, {0}), {2}, {0, 0}));
  EXPECT_TRUE(Is(ops::MeanGrad(cpu_, Scalar(1), empty), {0, 2}, {}));
  EXPECT_TRUE(std::isnan(Must(ToScalar<float>(Must(ops::Mean(cpu_, empty))))));
  EXPECT_ERROR(ops::Mean(cpu_, Make<int32_t>({}, {0})), kInvalidArgument,
               "empty");
  EXPECT_ERROR(ops::Sum(cpu_, x, {2}), kInvalidArgument, "no axis 2");
  EXPECT_ERROR(ops::Sum(cpu_, x, {1, -1}), kInvalidArgument, "twice");
  EXPECT_ERROR(ops::SumLike(cpu_, Scalar(1), x), kInvalidArgument, "broadcast");
  EXPECT_ERROR(ops::SumGrad(cpu_, x, x), kInvalidArgument, "must be float32[]");
}

TEST_F(OpsTest, ArgMax) {
  const Tensor x = Make({1, 7, 7, 9, kNaN, kNaN}, {2, 3});
  EXPECT_TRUE(Is<int64_t>(ops::ArgMax(cpu_, x), {2}, {1, 1}));
  EXPECT_TRUE(Is<int64_t>(
      ops::ArgMax(cpu_, Make<int32_t>({1, 5, 3, 2, 0, 0, 0, 1}, {2, 2, 2}), 1),
      {2, 2}, {1, 0, 0, 1}));
  EXPECT_TRUE(Is<int64_t>(ops::ArgMax(cpu_, Make({}, {0, 3})), {0}, {}));
  EXPECT_ERROR(ops::ArgMax(cpu_, Make({}, {3, 0})), kInvalidArgument, "empty");
  EXPECT_ERROR(ops::ArgMax(cpu_, Scalar(1)), kInvalidArgument, "no axis");
}

TEST_F(OpsTest, ShapesShareMemory) {
  const Tensor x = Make({1, 2, 3, 4, 5, 6}, {6});
  const Tensor matrix = Must(ops::Reshape(cpu_, x, {-1, 2}));
  EXPECT_TRUE(Is(matrix, {3, 2}, {1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(matrix->data(), x->data());
  EXPECT_EQ(Must(ops::Identity(cpu_, x))->data(), x->data());
  const Tensor alias = Must(ops::Alias(cpu_, x));
  EXPECT_NE(alias, x);
  EXPECT_EQ(alias->data(), x->data());
  EXPECT_TRUE(Is(ops::ReshapeLike(cpu_, matrix, x), {6}, {1, 2, 3, 4, 5, 6}));
  EXPECT_TRUE(Is<int64_t>(ops::Size(cpu_, matrix), {}, {6}));
  EXPECT_TRUE(Is(ops::Reshape(cpu_, Make({}, {0}), {-1, 4}), {0, 4}, {}));
  for (const Shape& shape :
       {Shape{4}, Shape{-1, 4}, Shape{-1, -1}, Shape{-1, 0}, Shape{-2, -3},
        Shape{kMax64, kMax64}}) {
    EXPECT_ERROR(ops::Reshape(cpu_, x, shape), kInvalidArgument, "float32[6]",
                 ShapeString(shape));
  }
}

TEST_F(OpsTest, Constants) {
  EXPECT_TRUE(
      Is(ops::Fill(cpu_, {DType::kFloat32, {2}}, 1.5), {2}, {1.5, 1.5}));
  EXPECT_TRUE(Is<int64_t>(
      cpu_.ExecuteOne(
          {"Fill", {{"dtype", DType::kInt64}, {"value", kMax64 - 1}}}, {}),
      {}, {kMax64 - 1}));
  for (const DType dtype : kDataTypes) {
    const Tensor x = As(dtype, {0, 1}, {2});
    Expect(ops::ZerosLike(cpu_, x), dtype, {2}, {0, 0});
    Expect(ops::OnesLike(cpu_, x), dtype, {2}, {1, 1});
  }
  EXPECT_ERROR(ops::Fill(cpu_, {DType::kFloat32, {-1}}, 0), kInvalidArgument,
               "negative");
  EXPECT_ERROR(ops::Fill(cpu_, {DType::kFloat64, {kMaxElements}}, 0),
               kResourceExhausted, "CPU:0", "no room");
}

TEST_F(OpsTest, RandomUniformDependsOnlyOnSeedAndIndex) {
  // Philox4x32-10 of a zero key and counter begins with these words.
  EXPECT_TRUE(Is(ops::RandomUniform(cpu_, {DType::kFloat32, {2}}), {2},
                 {0x6627e8p-24F, 0xe169c5p-24F}));
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    const auto draw = [&](int64_t size, const ops::RandomOptions& options) {
      const Tensor x =
          Must(ops::RandomUniform(*cpu1_, {dtype, {size}}, options));
      return Must(ToVector<double>(Must(ops::Cast(cpu_, x, DType::kFloat64))));
    };
    const std::vector<double> all = draw(10000, {.seed = 3});
    EXPECT_NEAR(std::accumulate(all.begin(), all.end(), 0.0) / 10000, 0.5,
                0.01);
    EXPECT_EQ(draw(6, {.seed = 3, .offset = 7}),
              std::vector(all.begin() + 7, all.begin() + 13));
    EXPECT_NE(draw(10000, {.seed = 4}), all);
    EXPECT_NE(draw(10000, {.seed = 3, .stream = 1}), all);
    // So narrow that a float32 often rounds up to the excluded end.
    for (const double x : draw(100, {.minval = 0x1p23, .maxval = 0x1p23 + 2})) {
      EXPECT_TRUE(x >= 0x1p23 && x < 0x1p23 + 2) << x;
    }
  }
  EXPECT_ERROR(ops::RandomUniform(cpu_, {}, {.minval = 2}), kInvalidArgument,
               "[2, 1)");
  EXPECT_ERROR(ops::RandomUniform(cpu_, {}, {.offset = -1}), kInvalidArgument,
               "offset");
}

TEST_F(OpsTest, Gather) {
  const Tensor x = Make({1, 2, 3, 4, 5, 6}, {3, 2});
  const Tensor indices = Make<uint8_t>({2, 0, 2}, {3});
  EXPECT_TRUE(Is(ops::Gather(cpu_, x, indices), {3, 2}, {5, 6, 1, 2, 5, 6}));
  EXPECT_TRUE(Is(ops::Gather(cpu_, x, Scalar<int64_t>(1)), {2}, {3, 4}));
  EXPECT_TRUE(Is(ops::Gather(cpu_, x, Make<int32_t>({}, {0})), {0, 2}, {}));
  EXPECT_TRUE(Is(ops::Gather(cpu_, Make({}, {3, 0}), indices), {3, 0}, {}));
  EXPECT_TRUE(
      Is(ops::GatherGrad(cpu_, x, x, indices), {3, 2}, {3, 4, 0, 0, 6, 8}));
  EXPECT_ERROR(ops::Gather(cpu_, x, Scalar<int32_t>(3)), kInvalidArgument,
               "index 3", "[0, 3)");
  EXPECT_ERROR(ops::Gather(cpu_, x, Scalar<int32_t>(-1)), kInvalidArgument,
               "index -1");
  EXPECT_ERROR(ops::Gather(cpu_, x, Scalar(1)), kInvalidArgument, "integers");
  EXPECT_ERROR(ops::Gather(cpu_, Scalar(1), indices), kInvalidArgument,
               "scalar");
  EXPECT_ERROR(ops::GatherGrad(cpu_, x, x, Make<int32_t>({0, 1, 3}, {3})),
               kInvalidArgument, "position 2");
}

TEST_F(OpsTest, CrossEntropy) {
  // Probabilities of 1/4 and 3/4, and logits that would overflow exp.
  const Tensor logits = Make({0, std::log(3.0F), 1000, -1000}, {2, 2});
  const auto [loss, backprop] = Must(
      ops::SparseSoftmaxCrossEntropy(cpu_, logits, Make<uint8_t>({0, 1}, {2})));
  const auto near = ::testing::FloatNear(1e-6);
  EXPECT_THAT(Must(ToVector<float>(loss)),
              ::testing::Pointwise(near, {std::log(4.0F), 2000.0F}));
  EXPECT_THAT(Must(ToVector<float>(backprop)),
              ::testing::Pointwise(near, {-0.75F, 0.75F, 1.0F, -1.0F}));
  EXPECT_TRUE(Is(Must(ops::SparseSoftmaxCrossEntropy(cpu_, Make({}, {0, 2}),
                                                     Make<int64_t>({}, {0})))
                     .backprop,
                 {0, 2}, {}));
  EXPECT_ERROR(
      ops::SparseSoftmaxCrossEntropy(cpu_, logits, Make<int32_t>({0, 2}, {2})),
      kInvalidArgument, "label 2", "[0, 2)");
  EXPECT_ERROR(
      ops::SparseSoftmaxCrossEntropy(cpu_, logits, Make<int32_t>({0}, {1})),
      kInvalidArgument, "int32[1]");
}

TEST_F(OpsTest, Assert) {
  EXPECT_OK(ops::Assert(cpu_, Scalar<bool>(true)));
  EXPECT_ERROR(ops::Assert(cpu_, Make<bool>({true, false}, {2}), "too big"),
               kInvalidArgument, "assertion failed: too big");
  EXPECT_ERROR(ops::Assert(cpu_, Scalar(1)), kInvalidArgument, "must be bool");
}

TEST_F(OpsTest, BadCallsNameTheirCause) {
  const Tensor x = Make({1, 2}, {2});
  EXPECT_ERROR(ops::Add(cpu_, x, Make({1, 2, 3}, {3})), kInvalidArgument,
               "Add on CPU:0", "[2]", "[3]");
  EXPECT_ERROR(ops::Add(cpu_, x, Scalar<int32_t>(1)), kInvalidArgument,
               "float32", "int32");
  EXPECT_ERROR(ops::Neg(cpu_, Scalar<bool>(true)), kInvalidArgument, "bool");
  EXPECT_ERROR(ops::Neg(cpu_, nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(ops::ReluGrad(cpu_, Scalar(1), x), kInvalidArgument,
               "float32[2]");
  EXPECT_ERROR(cpu_.Execute({"Add"}, {x}), kInvalidArgument,
               "must be 2, but is 1");
  EXPECT_ERROR(cpu_.Execute({"Conv2D"}, {x}), kNotFound, "Conv2D");
  EXPECT_ERROR(cpu_.Execute({"Cast"}, {x}), kInvalidArgument, "dtype",
               "missing");
  EXPECT_ERROR(cpu_.Execute({"Sum", {{"axis", 0}}}, {x}), kInvalidArgument,
               "no attribute \"axis\"", "axes");
  EXPECT_ERROR(MakeTensor<float>(cpu_, {1, 2}, {3}), kInvalidArgument,
               "12 bytes");
  EXPECT_ERROR(x->CopyToHost({}), kInvalidArgument, "8 bytes");
}

}  // namespace
}  // namespace pardev::testing
