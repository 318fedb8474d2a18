#include "collectives/shared_memory/reduce_kernel.h"

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "tests/collectives/reference.h"

namespace pardev::test {
namespace {

// Where one call's buffers lie.
struct Layout {
  size_t outputs = 1;
  bool in_place = false;  // Output i is input i, where there is one.
  bool bypass_cache = false;
  size_t skew = 0;     // Elements before the first buffer.
  size_t stagger = 0;  // Elements by which each buffer's alignment differs.
};

// Runs the kernel on buffers within one allocation, all of which is then
// compared. Returns the first difference.
std::string Mismatch(DType dtype, Reduction reduction,
                     const std::vector<Bytes>& inputs, ByteView expected,
                     const Layout& layout) {
  const size_t size = expected.size();
  const size_t element = ElementSize(dtype);
  const size_t pitch = (((size / 64) + 2) * 64) + (layout.stagger * element);
  const auto offset_of = [&](size_t buffer) {
    return 64 + (layout.skew * element) + (buffer * pitch);
  };
  const size_t first_output = layout.in_place ? 0 : inputs.size();
  Bytes memory(offset_of(inputs.size() + layout.outputs), '\xA5');
  auto* base = reinterpret_cast<std::byte*>(memory.data());

  std::vector<std::byte*> to;
  for (size_t i = 0; i < layout.outputs; ++i) {
    memory.replace(offset_of(first_output + i), size, Inverted(expected));
    to.push_back(base + offset_of(first_output + i));
  }
  std::vector<const std::byte*> from;
  for (size_t i = 0; i < inputs.size(); ++i) {
    memory.replace(offset_of(i), size, inputs[i].data(), size);
    from.push_back(base + offset_of(i));
  }
  Bytes after = memory;
  for (size_t i = 0; i < layout.outputs; ++i) {
    after.replace(offset_of(first_output + i), size, expected.data(), size);
  }
  internal::ReduceElements({.dtype = dtype,
                            .reduction = reduction,
                            .inputs = from,
                            .outputs = to,
                            .count = size / element,
                            .bypass_cache = layout.bypass_cache});
  return FirstDifference(memory, after);
}

// The parameter is the best instruction set that the kernel may use.
class ReduceKernelTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() &
                                    ~(GetParam() - 1));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(ReduceKernelTest, MatchesTheReferenceForEveryTypeAndReduction) {
  for (DType dtype : kTypesWithBytes) {
    for (int ranks : {1, 2, 3, 7}) {
      const std::vector<Bytes> inputs = RandomInputs(dtype, ranks, 4099);
      for (Reduction reduction : ReductionsOn(dtype)) {
        const Bytes expected = ReferenceReduce(dtype, reduction, inputs);
        for (size_t count : {0, 1, 31, 67, 4099}) {
          for (const Layout& layout :
               {Layout{}, Layout{.outputs = 2, .in_place = true, .skew = 1},
                Layout{.outputs = 3, .bypass_cache = true, .stagger = 1}}) {
            ASSERT_EQ(Mismatch(dtype, reduction, inputs,
                               expected.substr(0, count * ElementSize(dtype)),
                               layout),
                      "")
                << ReductionName(reduction) << " of " << ranks << " x "
                << DTypeName(dtype) << "[" << count << "] into "
                << layout.outputs;
          }
        }
      }
    }
  }
}

TEST_P(ReduceKernelTest, GivesTheSameBitsAtEveryAlignment) {
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    const std::vector<Bytes> inputs = RandomInputs(dtype, 2, 1100);
    for (Reduction reduction : {Reduction::kSum, Reduction::kMean}) {
      const Bytes expected = ReferenceReduce(dtype, reduction, inputs);
      for (size_t skew = 0; skew < 32; ++skew) {
        for (size_t flags = 0; flags < 16; ++flags) {
          const Layout layout = {.outputs = 1 + (flags & 1),
                                 .in_place = (flags & 2) != 0,
                                 .bypass_cache = (flags & 4) != 0,
                                 .skew = skew,
                                 .stagger = flags / 8};
          ASSERT_EQ(Mismatch(dtype, reduction, inputs, expected, layout), "")
              << ReductionName(reduction) << " of " << DTypeName(dtype)
              << ", skew " << skew << ", flags " << flags;
        }
      }
    }
  }
}

TEST_P(ReduceKernelTest, RoundsEverySixteenBitValue) {
  std::vector<uint16_t> values(1 << 16);
  std::iota(values.begin(), values.end(), 0);
  const Bytes all = ToBytes(values);
  // Each value meets itself, its neighbor (a tie), and distant ones.
  for (size_t shift : {0, 1, 0x401, 0x2C03, 0x8000}) {
    const std::vector<Bytes> inputs = {
        all, absl::StrCat(all.substr(2 * shift), all.substr(0, 2 * shift))};
    for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      for (Reduction reduction : ReductionsOn(dtype)) {
        ASSERT_EQ(Mismatch(dtype, reduction, inputs,
                           ReferenceReduce(dtype, reduction, inputs), {}),
                  "")
            << ReductionName(reduction) << " of " << DTypeName(dtype)
            << ", shift " << shift;
      }
    }
  }
}

std::vector<int64_t> SupportedTargets() {
  std::vector<int64_t> targets;
  // The kernel is not compiled for SSSE3.
  for (int64_t rest = hwy::SupportedTargets() & HWY_TARGETS & ~HWY_SSSE3;
       rest != 0; rest &= rest - 1) {
    targets.push_back(rest & -rest);
  }
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Targets, ReduceKernelTest,
                         testing::ValuesIn(SupportedTargets()),
                         [](const auto& target) {
                           return std::string(hwy::TargetName(target.param));
                         });

}  // namespace
}  // namespace pardev::test
