// The main function of GPU tests, both against the double and on hardware.

#include <gtest/gtest.h>

#include <iostream>
#include <string>

#include "gpu/device.h"
#include "tests/gpu_double/control.h"

namespace {

// What CTest and the bundle's runner take for a skipped program.
constexpr int kSkipped = 77;

class ViolationListener : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    pardev::gpu_double::Reset();
    for (const std::string& violation : pardev::gpu_double::TakeViolations()) {
      ADD_FAILURE() << "Violation: " << violation;
    }
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (!GTEST_FLAG_GET(list_tests) && pardev::gpu_double::GpuCount() == 0) {
    std::cout << "Skipped: " << pardev::internal::cuda::CheckDevice(0).message()
              << "\n";
    return kSkipped;
  }
  testing::UnitTest::GetInstance()->listeners().Append(new ViolationListener);
  const int result = RUN_ALL_TESTS();
  // From a suite's or an environment's teardown. Each was printed as it arose.
  return pardev::gpu_double::TakeViolations().empty() ? result : 1;
}
