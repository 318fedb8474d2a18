#ifndef PARDEV_TESTS_PARALLEL_DEVICE_FIXTURE_H_
#define PARDEV_TESTS_PARALLEL_DEVICE_FIXTURE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tests/support/status_matchers.h"  // IWYU pragma: export

namespace pardev::testing {

// The values of each replica.
using Values = std::vector<std::vector<int32_t>>;

// Its helpers throw on an error, which fails the test.
class ParallelDeviceTest : public ::testing::Test {
 protected:
  std::shared_ptr<Device> Cpu(int index);

  // Over cpu:0 to cpu:`size - 1`.
  std::shared_ptr<ParallelDevice> MakeDevice(
      int size, const ParallelDeviceOptions& options = {});

  const std::unique_ptr<Context> context_ = Context::Create().value();
};

Tensor PackValues(ParallelDevice& device, const Values& values);
Values ValuesOf(const absl::StatusOr<Tensor>& tensor);
Tensor Zeros(Device& device, const TensorSpec& spec);

// Checks that a sum of <1, 2, ...> is right.
void ExpectWorks(ParallelDevice& device);

// Polls until `condition` holds. Fails the test after a minute.
void WaitUntil(const std::function<bool()>& condition);

// Blocks until the replica is asked to stop.
absl::Status AwaitStop(Replica& replica);

// A closure in which the last replica stays away from the others' barrier until
// it is asked to stop. Each replica first adds 1 to `started`.
std::function<absl::Status(Replica&)> StuckInCollective(
    std::atomic<int>& started);

absl::Status DoNothing(Replica& replica);

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_PARALLEL_DEVICE_FIXTURE_H_
