// Inputs that collective libraries are known to get wrong.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/float16.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/reference.h"

namespace pardev::test {
namespace {

using Numbers = std::vector<double>;

constexpr DType kFloatTypes[] = {DType::kFloat16, DType::kBFloat16,
                                 DType::kFloat32, DType::kFloat64};

Bytes Encode(DType dtype, const Numbers& numbers) {
  Bytes bytes;
  VisitDType(dtype, [&]<typename T>(T element) {
    for (double number : numbers) {
      if constexpr (std::is_class_v<T>) {
        element = T::FromFloat(static_cast<float>(number));
      } else {
        element = static_cast<T>(number);
      }
      bytes.append(reinterpret_cast<const char*>(&element), sizeof(T));
    }
  });
  return bytes;
}

// Out of place, in place and mixed.
absl::Status CheckAllReduce(Rank& me, DType dtype, Reduction reduction,
                            ByteView input, ByteView expected) {
  const auto count = static_cast<int64_t>(input.size() / ElementSize(dtype));
  const TensorSpec spec = {dtype, {count}};
  for (Placement placement : kPlacements) {
    PARDEV_RETURN_IF_ERROR(
        me.Check({ReductionName(reduction), spec, input, expected, placement},
                 [&](const void* from, void* to) {
                   return me->AllReduce(from, to, spec, reduction);
                 }));
  }
  return absl::OkStatus();
}

Bytes Repeat(ByteView bytes, size_t times) {
  const size_t size = bytes.size() * times;
  Bytes repeated(bytes);
  repeated.reserve(size);
  while (repeated.size() < size)
    repeated.append(repeated, 0, size - repeated.size());
  return repeated;
}

// Checks the values alone, and repeated so that they fill the bodies and tails
// of vectors on every rank.
absl::Status CheckNumbers(Rank& me, DType dtype, Reduction reduction,
                          const std::vector<Numbers>& per_rank,
                          const Numbers& expected) {
  for (size_t times : {1, 67, 20011}) {
    PARDEV_RETURN_IF_ERROR(
        CheckAllReduce(me, dtype, reduction,
                       Repeat(Encode(dtype, per_rank[me->rank()]), times),
                       Repeat(Encode(dtype, expected), times)));
  }
  return absl::OkStatus();
}

TEST_P(ValueTest, MinAndMaxPropagateNan) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const std::vector<Numbers> inputs = {{kNan, 1, 1, 1, 1},
                                       {2, kNan, 2, 2, 2},
                                       {3, 3, kNan, 3, 3},
                                       {4, 4, 4, kNan, 4}};
  OnRanks(4, [&](Rank& me) {
    for (DType dtype : kFloatTypes) {
      PARDEV_RETURN_IF_ERROR(CheckNumbers(me, dtype, Reduction::kMin, inputs,
                                          {kNan, kNan, kNan, kNan, 1}));
      PARDEV_RETURN_IF_ERROR(CheckNumbers(me, dtype, Reduction::kMax, inputs,
                                          {kNan, kNan, kNan, kNan, 4}));
    }
    return absl::OkStatus();
  });
}

TEST_P(ValueTest, Float16MeanNeitherOverflowsNorUnderflows) {
  const Numbers values = {60000, 0x1p-24};
  OnRanks(4, [&](Rank& me) {
    return CheckNumbers(me, DType::kFloat16, Reduction::kMean,
                        {values, values, values, values}, values);
  });
}

TEST_P(ValueTest, BFloat16SumRoundsOnce) {
  OnRanks(5, [](Rank& me) {
    return CheckNumbers(me, DType::kBFloat16, Reduction::kSum,
                        {{256}, {1}, {1}, {1}, {1}}, {260});
  });
}

TEST_P(ValueTest, IntegerMeanTruncatesAndDoesNotWrap) {
  OnRanks(2, [](Rank& me) {
    return CheckNumbers(me, DType::kInt32, Reduction::kMean,
                        {{1, -1, 2147483647}, {2, -2, 2147483647}},
                        {1, -1, 2147483647});
  });
}

TEST_P(ValueTest, BitwiseReductionsAreNotLogical) {
  OnRanks(2, [](Rank& me) {
    const auto check = [&](Reduction reduction, double expected) {
      return CheckNumbers(me, DType::kInt32, reduction, {{3}, {5}}, {expected});
    };
    PARDEV_RETURN_IF_ERROR(check(Reduction::kOr, 7));
    PARDEV_RETURN_IF_ERROR(check(Reduction::kAnd, 1));
    return check(Reduction::kXor, 6);
  });
}

TEST_P(ValueTest, SumsInRankOrderAtEveryOffset) {
  OnRanks(4, [](Rank& me) {
    return CheckNumbers(me, DType::kFloat32, Reduction::kSum,
                        {{1e8}, {1}, {-1e8}, {1}}, {1});
  });
}

TEST_P(ValueTest, InPlaceSumCountsEachInputOnce) {
  OnRanks(3, [](Rank& me) {
    return CheckNumbers(me, DType::kFloat32, Reduction::kSum,
                        {{1}, {10}, {100}}, {111});
  });
}

// Sums `count` floats. They repeat with a prime period, which is quicker than
// drawing them all and still shows an element that is out of place.
absl::Status CheckLongSum(Rank& me, size_t count) {
  constexpr size_t kPeriod = 1009;
  const auto stretch = [count](ByteView period) {
    Bytes bytes = Repeat(period, (count / kPeriod) + 1);
    bytes.resize(count * sizeof(float));
    return bytes;
  };
  const auto inputs = RandomInputs(DType::kFloat32, me->size(), kPeriod);
  return CheckAllReduce(
      me, DType::kFloat32, Reduction::kSum, stretch(inputs[me->rank()]),
      stretch(ReferenceReduce(DType::kFloat32, Reduction::kSum, inputs)));
}

TEST_P(ValueTest, CountsThatDoNotDivideAmongTheRanks) {
  for (int ranks : {1, 3, 5, 7}) {
    OnRanks(ranks, [ranks](Rank& me) {
      for (int count : {1, ranks - 1, ranks + 1, 1000003}) {
        PARDEV_RETURN_IF_ERROR(CheckLongSum(me, count));
      }
      return absl::OkStatus();
    });
  }
}

TEST_P(ValueTest, MeanOnOneRankKeepsTheTail) {
  OnRanks(1, [](Rank& me) {
    const Bytes input = RandomInputs(DType::kBFloat16, 1, 1048584)[0];
    return CheckAllReduce(me, DType::kBFloat16, Reduction::kMean, input, input);
  });
}

TEST_P(ValueTest, BuffersLargerThanTheCache) {
  if (PARDEV_TESTS_ARE_SANITIZED) GTEST_SKIP() << "too large to sanitize";
  OnRanks(2, [](Rank& me) { return CheckLongSum(me, (size_t{9} << 20) + 3); });
}

TEST_P(ValueTest, MoreElementsThanAnInt32Counts) {
  constexpr size_t kCount = (size_t{1} << 31) + 5;
  constexpr size_t kPiece = size_t{1} << 20;
  if (PARDEV_TESTS_ARE_SANITIZED) GTEST_SKIP() << "too large to sanitize";
  if (!backend().CanRun(2, kCount)) GTEST_SKIP() << "needs 2 GiB per rank";
  OnRanks(2, [&](Rank& me) {
    const std::unique_ptr<Buffer> buffer = me.Allocate(kCount);
    const Bytes input(kPiece, static_cast<char>(me->rank() + 1));
    for (size_t at = 0; at < kCount; at += kPiece) {
      buffer->Upload(at, ByteView(input).substr(0, kCount - at));
    }
    PARDEV_RETURN_IF_ERROR(me->AllReduce(buffer->data(), buffer->data(),
                                         {DType::kUint8, {kCount}}));
    const Bytes threes(kPiece, 3);
    for (size_t at = 0; at < kCount; at += kPiece) {
      const ByteView expected = ByteView(threes).substr(0, kCount - at);
      const std::string difference =
          FirstDifference(buffer->Download(at, expected.size()), expected);
      if (!difference.empty()) {
        return absl::InternalError(absl::StrCat("at ", at, ", ", difference));
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace pardev::test
