#include "pardev/hosts/eager/dlpack.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "hosts/eager/dlpack/abi.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/dlpack_fixture.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

class DLPackTest : public EagerTest {
 protected:
  std::vector<float> values_ = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
};

TEST_F(DLPackTest, BothStructsShareCompactMemoryUntilTheLastViewIsGone) {
  for (const bool versioned : {true, false}) {
    Producer producer(values_.data(), {2, 1, 3}, {3, 77, 1});
    Tensor x = Must(versioned ? FromDLPack(producer.versioned(), *cpu0_)
                              : FromDLPack(producer.legacy(), *cpu0_));
    EXPECT_TRUE(Is(x, {2, 1, 3}, {0, 1, 2, 3, 4, 5}));
    x = Must(ops::Reshape(*cpu1_, x, {6}));
    EXPECT_EQ(x->data(), values_.data());
    EXPECT_EQ(producer.deletions, 0);
    x.reset();
    EXPECT_EQ(producer.deletions, 1);
  }
}

TEST_F(DLPackTest, ReadsEveryLayout) {
  struct Case {
    std::vector<int64_t> shape, strides;
    uint64_t first;
    std::vector<float> expected;
  };
  const Case cases[] = {{{}, {}, 5, {5}},
                        {{2, 2}, {}, 3, {3, 4, 5, 6}},
                        {{3, 2}, {1, 3}, 0, {0, 3, 1, 4, 2, 5}},
                        {{2, 3}, {6, 1}, 1, {1, 2, 3, 7, 8, 9}},
                        {{2, 2}, {-4, -1}, 11, {11, 10, 7, 6}},
                        {{2, 3}, {0, 1}, 0, {0, 1, 2, 0, 1, 2}},
                        {{2, 1, 2}, {1, 9, 0}, 2, {2, 2, 3, 3}},
                        {{2, 2, 2}, {1, 2, 4}, 0, {0, 4, 2, 6, 1, 5, 3, 7}},
                        {{3, 0}, {5, 5}, 0, {}}};
  for (const Case& c : cases) {
    Producer producer(values_.data(), c.shape, c.strides);
    producer.managed.array.byte_offset = c.first * sizeof(float);
    EXPECT_TRUE(Is(FromDLPack(producer.versioned(), *cpu0_),
                   Shape(c.shape.begin(), c.shape.end()), c.expected));
    EXPECT_EQ(producer.deletions, 1);
  }
}

TEST_F(DLPackTest, CopiesUnalignedElementsAndOddBools) {
  alignas(float) std::byte bytes[9] = {};
  std::memcpy(bytes + 1, &values_[1], 8);
  Producer unaligned(bytes + 1, {2});
  const Tensor x = Must(FromDLPack(unaligned.versioned(), *cpu0_));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(x->data()) % alignof(float), 0);
  EXPECT_TRUE(Is(x, {2}, {1, 2}));

  uint8_t flags[] = {0, 1, 200};
  Producer bools(flags, {3});
  bools.managed.array.element = {dlpack::Kind::kBool, 8};
  EXPECT_TRUE(
      Is<int32_t>(ops::Cast(*cpu0_, Must(FromDLPack(bools.versioned(), *cpu0_)),
                            DType::kInt32),
                  {3}, {0, 1, 1}));
}

TEST_F(DLPackTest, RefusesABadDescriptionAndStillDeletesIt) {
  using Spoil = std::function<void(dlpack::Versioned&)>;
  const std::pair<Spoil, std::string> cases[] = {
      {[](auto& m) { m.major = 2; }, "DLPack 2.1"},
      {[](auto& m) { m.array.element.lanes = 4; }, "lanes 4"},
      {[](auto& m) { m.array.element.bits = 8; }, "bits 8"},
      {[](auto& m) { m.array.location.memory = dlpack::Memory{10}; },
       "DLPack type 10"},
      {[](auto& m) { m.array.location.memory = dlpack::Memory::kCuda; },
       "memory of GPU 0"},
      {[](auto& m) { m.array.rank = -1; }, "-1 dimensions"},
      {[](auto& m) { m.array.rank = 65; }, "65 dimensions"},
      {[](auto& m) { m.array.shape = nullptr; }, "shape is null"},
      {[](auto& m) { m.array.shape[0] = -3; }, "-3"},
      {[](auto& m) { m.array.data = nullptr; }, "is null"},
      {[](auto& m) {
         m.array.strides[0] = std::numeric_limits<int64_t>::min();
       },
       "past any memory"}};
  for (const auto& [spoil, text] : cases) {
    Producer producer(values_.data(), {3}, {1});
    spoil(producer.managed);
    const std::string error =
        FromDLPack(producer.versioned(), *cpu0_).status().ToString();
    EXPECT_NE(error.find(text), std::string::npos) << error;
    EXPECT_EQ(producer.deletions, 1);
  }
  EXPECT_ERROR(FromDLPack(static_cast<DLManagedTensor*>(nullptr), *cpu0_),
               kInvalidArgument, "null");
}

TEST_F(DLPackTest, AVariableNeitherWritesNorFollowsBorrowedMemory) {
  Producer producer(values_.data(), {2});
  const Tensor variable = Must(ops::MakeVariable(
      *cpu0_, Must(FromDLPack(producer.versioned(), *cpu0_))));
  values_[0] = 50;
  ASSERT_OK(ops::AssignAddVariable(*cpu0_, variable, Make({1, 1}, {2})));
  EXPECT_TRUE(Is(ops::ReadVariable(*cpu0_, variable), {2}, {1, 2}));
  EXPECT_EQ(values_[1], 1);
  EXPECT_ERROR(ToDLPack(variable), kInvalidArgument, "read the variable");
}

TEST_F(DLPackTest, ExportsEveryTypeWithoutACopy) {
  for (const DType dtype : kTypesWithBytes) {
    const Tensor x = Must(cpu0_->CopyFromHost(
        {dtype, {2, 3}}, std::vector(6 * ElementSize(dtype), std::byte{1})));
    for (const Tensor& back :
         {Must(FromDLPack(Must(ToDLPack(x)), *cpu1_)),
          Must(FromDLPack(Must(ToLegacyDLPack(x)), *cpu1_))}) {
      EXPECT_EQ(back->data(), x->data());
      EXPECT_EQ(Must(back->spec()), Must(x->spec()));
    }
  }
  const auto exported = Consume(ToDLPack(Make({1, 2, 3, 4, 5, 6}, {2, 3})));
  EXPECT_EQ(exported->flags, 0);
  EXPECT_EQ(exported->array.strides[0], 3);
  EXPECT_EQ(exported->array.strides[1], 1);
  EXPECT_EQ(static_cast<float*>(exported->array.data)[5], 6);
}

TEST_F(DLPackTest, ReadOnlyMemoryGoesOutReadOnlyOrCopied) {
  Producer producer(values_.data(), {4});
  producer.managed.flags = dlpack::kReadOnlyFlag;
  const Tensor x = Must(ops::Reshape(
      *cpu0_, Must(FromDLPack(producer.versioned(), *cpu0_)), {2, 2}));
  EXPECT_EQ(Consume(ToDLPack(x))->flags, dlpack::kReadOnlyFlag);
  EXPECT_EQ(Consume(ToDLPack(x, {.copy = true}))->flags, dlpack::kCopiedFlag);
  const Tensor legacy = Must(FromDLPack(Must(ToLegacyDLPack(x)), *cpu0_));
  EXPECT_NE(legacy->data(), x->data());
  EXPECT_TRUE(Is(legacy, {2, 2}, {0, 1, 2, 3}));
}

TEST_F(DLPackTest, AParallelDeviceMirrorsAndCopiesOff) {
  const auto device = Parallel();
  Producer producer(&values_[7], {});
  const Tensor x = Must(FromDLPack(producer.versioned(), *device));
  EXPECT_TRUE(Are(x, {7, 7}));
  EXPECT_EQ(*static_cast<float*>(Consume(ToDLPack(x))->array.data), 7);
  EXPECT_ERROR(ToDLPack(Must(device->DeviceIds())), kFailedPrecondition,
               "unpack");
}

}  // namespace
}  // namespace pardev::testing
