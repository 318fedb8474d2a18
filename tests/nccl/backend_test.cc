// The NCCL back end: the conformance suite, and whose arithmetic is used.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/float16.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/gpu_buffer.h"
#include "tests/collectives/reference.h"
#include "tests/gpu_double/control.h"
#include "tests/nccl/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

// The double is given as many GPUs as it needs.
bool HasGpus(int count) {
  if (gpu_double::IsActive()) gpu_double::SetGpuCount(count);
  return gpu_double::GpuCount() >= count;
}

template <Way kWay>
class Nccl : public Backend {
 public:
  bool CanRun(int ranks, size_t bytes) const override {
    // The double would take minutes over the largest buffers.
    if (gpu_double::IsActive()) return bytes == 0 && HasGpus(ranks);
    // A real communicator takes seconds to connect, so try only one size.
    return ranks == std::min(gpu_double::GpuCount(), 3);
  }

  bool HasAllToAllRows() const override { return kWay != Way::kFromId; }

  absl::Status RunRanks(
      int ranks, absl::FunctionRef<void(Communicator&)> body) const override {
    OnNcclRanks(kWay, ranks, body, absl::Minutes(1),
                NcclArithmetic::kRankOrder);
    return absl::OkStatus();
  }

  std::unique_ptr<Buffer> Allocate(size_t size) const override {
    return std::make_unique<GpuBuffer>(size);
  }
};

using NcclCommunicatorSet = Nccl<Way::kFactory>;
using NcclFromId = Nccl<Way::kFromId>;

// Each rank has three threads here, so the sweeps stop at three ranks.
const auto kWays = ::testing::Values(FactoryOf<NcclCommunicatorSet>(),
                                     FactoryOf<NcclFromId>());
INSTANTIATE_TEST_SUITE_P(Nccl, SweepTest,
                         ::testing::Combine(kWays, ::testing::Values(1, 2, 3)));
INSTANTIATE_TEST_SUITE_P(Nccl, ValueTest, kWays);

template <typename T>
T AllReduceOne(Communicator& me, T value, Reduction reduction) {
  GpuBuffer buffer(sizeof(T));
  buffer.Upload(0, ToBytes(std::vector{value}));
  EXPECT_OK(me.AllReduce(buffer.data(), buffer.data(), {DTypeOf<T>(), {}},
                         reduction));
  buffer.Download(0, sizeof(T))
      .copy(reinterpret_cast<char*>(&value), sizeof(T));
  return value;
}

struct Results {
  float bfloat16_sum;
  float max_with_nan;
  int32_t integer_mean;
  float tiny_mean;
};

Results TrickyResults(Way way, NcclArithmetic arithmetic) {
  Results results = {};
  OnNcclRanks(
      way, 4,
      [&](Communicator& me) {
        const bool first = me.rank() == 0;
        const Results mine = {
            AllReduceOne(me, BFloat16::FromFloat(first ? 256 : 1),
                         Reduction::kSum)
                .ToFloat(),
            AllReduceOne(me, first ? NAN : 1.0F, Reduction::kMax),
            AllReduceOne(me, int32_t{1} << 30, Reduction::kMean),
            AllReduceOne(me, 0x1p-149F, Reduction::kMean)};
        if (first) results = mine;
      },
      absl::Minutes(1), arithmetic);
  return results;
}

using ArithmeticTest = ::testing::TestWithParam<Way>;

TEST_P(ArithmeticTest, TheDefaultKeepsTheRules) {
  PARDEV_REQUIRE_GPUS(4);
  const Results results =
      TrickyResults(GetParam(), NcclArithmetic::kWithinRules);
  EXPECT_EQ(results.bfloat16_sum, 260);
  EXPECT_TRUE(std::isnan(results.max_with_nan));
  EXPECT_EQ(results.integer_mean, 1 << 30);
  EXPECT_EQ(results.tiny_mean, 0x1p-149F);
}

TEST_P(ArithmeticTest, NativeReductionsAreNccls) {
  PARDEV_REQUIRE_DOUBLE();
  const Results results = TrickyResults(GetParam(), NcclArithmetic::kNative);
  EXPECT_EQ(results.bfloat16_sum, 256);
  EXPECT_EQ(results.max_with_nan, 1);
  EXPECT_EQ(results.integer_mean, 0);
  EXPECT_EQ(results.tiny_mean, 0);
}

// Rank r brings (r + 1) * (i % 1009), so that every mean is exact.
void CheckMeans(Communicator& me, int64_t count) {
  const auto values = [](Shard part, float factor) {
    Floats result(part.size);
    for (int64_t i = 0; i < part.size; ++i) {
      result[i] = factor * static_cast<float>((part.begin + i) % 1009);
    }
    return result;
  };
  const float mean = (me.size() + 1) / 2.0F;
  const GpuFloats input(values({0, count}, me.rank() + 1.0F));
  const Shard shard = ShardOf(count, me.rank(), me.size());
  const GpuFloats part((Floats(shard.size)));
  const GpuFloats whole((Floats(count)));
  ASSERT_OK(me.ReduceScatter(input.data(), part.data(), input.spec,
                             Reduction::kMean));
  EXPECT_TRUE(part.Read().value() == values(shard, mean));
  ASSERT_OK(
      me.Reduce(input.data(), whole.data(), input.spec, Reduction::kMean, 1));
  EXPECT_TRUE(whole.Read().value() ==
              values({0, count}, me.rank() == 1 ? mean : 0));
  ASSERT_OK(
      me.AllReduce(input.data(), input.data(), input.spec, Reduction::kMean));
  EXPECT_TRUE(input.Read().value() == values({0, count}, mean));
}

TEST_P(ArithmeticTest, NcclSumsTheMeansOfWideFloats) {
  PARDEV_REQUIRE_GPUS(3);
  OnNcclRanks(GetParam(), 3, [](Communicator& me) {
    for (const int64_t count : {2, 6, 1000}) CheckMeans(me, count);
  });
  EXPECT_EQ(gpu_double::CallCount("ncclSend"), 0);
}

TEST(NcclScratchTest, ALargeReductionGoesInPieces) {
  PARDEV_REQUIRE_GPUS(2);
  if (PARDEV_TESTS_ARE_SANITIZED) GTEST_SKIP() << "too large to sanitize";
  OnNcclRanks(
      Way::kFactory, 2, [](Communicator& me) { CheckMeans(me, (8 << 20) + 1); },
      absl::Minutes(1), NcclArithmetic::kRankOrder);
}

INSTANTIATE_TEST_SUITE_P(Nccl, ArithmeticTest,
                         ::testing::Values(Way::kFactory, Way::kFromId),
                         WayName);

}  // namespace
}  // namespace pardev::test
