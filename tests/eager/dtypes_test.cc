// The types that are stored and moved, but not computed on.

#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

using Complex = std::complex<float>;

static_assert(static_cast<int>(DType::kFloat64) == 12 &&
              static_cast<int>(DType::kOpaque) == 14);

class WideTypesTest : public ::testing::Test {
 protected:
  Tensor FromBytes(DType dtype, const std::vector<uint8_t>& bytes) {
    const auto count = static_cast<int64_t>(bytes.size() / ElementSize(dtype));
    return cpu_
        ->CopyFromHost(
            {dtype, {count}},
            {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()})
        .value();
  }

  const std::unique_ptr<Context> context_ = Context::Create().value();
  const std::shared_ptr<Device> cpu_ = context_->FindDevice("cpu:0").value();
  const std::shared_ptr<ParallelDevice> pair_ =
      context_->CreateParallelDevice("custom:0", {"cpu:0", "cpu:1"}).value();
};

TEST_F(WideTypesTest, ComplexNumbersHaveASumAMeanAndAProduct) {
  const Tensor x =
      pair_->ScalarsFromSequence<Complex>({{1, 2}, {3, -4}}).value();
  const auto reduced = [&](Reduction reduction) {
    return pair_->Unpack(pair_->AllReduce(x, reduction).value()).value()[1];
  };
  EXPECT_EQ(ToScalar<Complex>(reduced(Reduction::kSum)).value(),
            Complex(4, -2));
  EXPECT_EQ(reduced(Reduction::kMean)->Summary(), "2-1j");
  EXPECT_EQ(reduced(Reduction::kProd)->Summary(), "11+2j");
  EXPECT_ERROR(pair_->AllReduce(x, Reduction::kMax), kInvalidArgument,
               "not defined on complex64");
}

TEST_F(WideTypesTest, Float8ValuesArePrinted) {
  const auto summary = [&](DType dtype) {
    return FromBytes(dtype, {0x01, 0x40, 0x78, 0x7F, 0x80, 0xFC})->Summary();
  };
  EXPECT_EQ(summary(DType::kFloat8E3M4), "[0.015625, 2, nan, nan, -0, nan]");
  EXPECT_EQ(summary(DType::kFloat8E4M3), "[0.00195312, 2, inf, nan, -0, nan]");
  EXPECT_EQ(summary(DType::kFloat8E4M3B11Fnuz),
            "[0.00012207, 0.125, 16, 30, nan, -24]");
  EXPECT_EQ(summary(DType::kFloat8E4M3Fn),
            "[0.00195312, 2, 256, nan, -0, -384]");
  EXPECT_EQ(summary(DType::kFloat8E4M3Fnuz),
            "[0.000976562, 1, 128, 240, nan, -192]");
  EXPECT_EQ(summary(DType::kFloat8E5M2),
            "[1.52588e-05, 2, 32768, nan, -0, -inf]");
  EXPECT_EQ(summary(DType::kFloat8E5M2Fnuz),
            "[7.62939e-06, 1, 16384, 57344, nan, -32768]");
  EXPECT_EQ(summary(DType::kFloat8E8M0Fnu),
            "[1.17549e-38, 1.0842e-19, 0.0078125, 1, 2, 4.25353e+37]");
}

TEST_F(WideTypesTest, OpsMoveThemOrRefuseThem) {
  const Tensor first = MakeTensor<int32_t>(*cpu_, {0}).value();
  for (const DType dtype : kTypesWithBytes) {
    if (IsData(dtype)) continue;
    const std::string name(DTypeName(dtype));
    const Tensor x =
        FromBytes(dtype, std::vector<uint8_t>(ElementSize(dtype), 0x41));
    EXPECT_EQ(ops::Gather(*cpu_, x, first).value()->Summary(), x->Summary());
    EXPECT_ERROR(ops::Gather(*cpu_, first, x), kInvalidArgument, name);
    EXPECT_ERROR(ops::Cast(*cpu_, x, DType::kFloat32), kInvalidArgument, name);
    EXPECT_ERROR(ops::Cast(*cpu_, first, dtype), kInvalidArgument, name);
    EXPECT_ERROR(ops::Add(*cpu_, x, x), kInvalidArgument, name);
    EXPECT_ERROR(ops::Equal(*cpu_, x, x), kInvalidArgument, name);
    EXPECT_ERROR(cpu_->Execute({"OnesLike"}, {x}), kInvalidArgument, name);
    EXPECT_ERROR(cpu_->Execute({"Fill", {{"dtype", dtype}, {"value", 1}}}, {}),
                 kInvalidArgument, name);
    if (IsFloat8(dtype)) {
      EXPECT_ERROR(pair_->AllReduce(x), kInvalidArgument, name, "wider float");
    }
  }
}

}  // namespace
}  // namespace pardev::testing
