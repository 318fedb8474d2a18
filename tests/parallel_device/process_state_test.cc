// Results and errors do not depend on what the program does to its process.

#include "tests/support/process_state.h"

#include <atomic>
#include <cfenv>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/float16.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "tests/parallel_device/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

using ProcessStateTest = ParallelDeviceTest;

void ExpectOnAllReplicas(const Tensor& x, const std::vector<float>& expected) {
  for (const Tensor& own : ParallelTensor::From(x)->replicas()) {
    EXPECT_TRUE(ToVector<float>(own).value() == expected);
  }
}

TEST_F(ProcessStateTest, SignalsDoNotDisturbAMatMul) {
  const auto device = MakeDevice(2);
  const auto ones = [&](const Shape& shape) {
    return device->ExecuteOne({"Fill", {{"shape", shape}, {"value", 1}}}, {})
        .value();
  };
  const Tensor a = ones({64, 784});
  const Tensor b = ones({784, 256});
  const SignalStorm storm(absl::Microseconds(200));
  for (int i = 0; i < (kSanitized ? 3 : 300); ++i) {
    ExpectOnAllReplicas(ops::MatMul(*device, a, b).value(),
                        std::vector<float>(64 * 256, 784));
  }
}

TEST_F(ProcessStateTest, TheFloatingPointModeChangesNoBits) {
  const std::vector<float> values = {1e-39F, 1.0F / 3};
  const std::vector<float> sums = {values[0] + values[0] + values[0],
                                   values[1] + values[1] + values[1]};
  const auto made_before = MakeDevice(3);
  Tensors results;
  {
    const OddFloatMode mode(FE_DOWNWARD);
    for (const auto& device : {made_before, MakeDevice(3)}) {
      const Tensor x = MakeTensor<float>(*device, values).value();
      results.push_back(device->AllReduce(x).value());
      results.push_back(
          ops::Add(*device, ops::Add(*device, x, x).value(), x).value());
    }
    const volatile float subnormal = 0x1.Cp-24F;
    EXPECT_EQ(Float16::FromFloat(subnormal).bits, 2);
  }
  for (const Tensor& result : results) ExpectOnAllReplicas(result, sums);
}

TEST_F(ProcessStateTest, EveryReplicaRunsTheUsersCodeInTheCallersMode) {
  const auto device = MakeDevice(3);
  const auto expect_rounded_up = [&](bool up) {
    EXPECT_OK(device->Run([up](Replica& replica) {
      absl::Status status = replica.Barrier();
      const volatile float tiny = 1e-30F;
      EXPECT_EQ(1 + tiny > 1, up);
      return status;
    }));
  };
  {
    const OddFloatMode mode(FE_UPWARD);
    expect_rounded_up(true);
  }
  expect_rounded_up(false);
  EXPECT_OK(device->Run([](Replica&) {
    fesetround(FE_UPWARD);
    return absl::OkStatus();
  }));
  expect_rounded_up(false);
  fesetround(FE_TONEAREST);
}

TEST_F(ProcessStateTest, TimeSpentStoppedDoesNotCountTowardsATimeout) {
  const auto device = MakeDevice(3, {.timeout = absl::Seconds(1)});
  EXPECT_OK(device->Run([](Replica& replica) {
    for (int i = 0; i < 2 && replica.rank() == 1; ++i) {
      absl::SleepFor(absl::Milliseconds(100));
      StopProcessFor(absl::Milliseconds(1200));
    }
    return replica.Barrier();
  }));
}

TEST_F(ProcessStateTest, ATimeoutNamesOnlyTheCallsOfItsOwnRun) {
  const auto device = MakeDevice(2);
  const CallOptions brief = {.timeout = absl::Milliseconds(50)};
  ASSERT_OK(device->Barrier());
  const absl::Status status = device->Run(AwaitStop, brief);
  EXPECT_ERROR(status, kDeadlineExceeded, "timed out");
  EXPECT_THAT(std::string(status.message()),
              ::testing::Not(::testing::HasSubstr("barrier")));

  ASSERT_OK(device->Barrier());
  std::atomic<int> started = 0;
  EXPECT_ERROR(
      device->Run(StuckInCollective(started), {.timeout = absl::Seconds(1)}),
      kDeadlineExceeded, "rank 0 last entered barrier (its call 1)",
      "rank 1 has entered no call");
}

TEST_F(ProcessStateTest, ATimeoutOnManyDevicesIsShort) {
  const int size = kSanitized ? 64 : 1024;
  const auto device = MakeDevice(size, {.timeout = absl::Seconds(2)});
  std::atomic<int> started = 0;
  const absl::Status one = device->Run(StuckInCollective(started));
  EXPECT_ERROR(one, kDeadlineExceeded,
               absl::StrCat("rank ", size - 1, " has entered no call"),
               absl::StrCat("and ", size - 16, " more"));
  EXPECT_LT(one.message().size(), 1500);
  const absl::Status all =
      device->Run(AwaitStop, {.timeout = absl::Milliseconds(50)});
  EXPECT_ERROR(all, kDeadlineExceeded, " more");
  EXPECT_LT(all.message().size(), 1500);
}

}  // namespace
}  // namespace pardev::testing
