// What check_runner gives to the bundle's runner. Most of it goes wrong.

#include <cuda_runtime_api.h>

#include <cstdlib>

#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gtest/gtest.h"
#include "tests/gpu_double/control.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::cuda {
namespace {

bool poisoned = false;

void ExpectAFreshGpu() {
  EXPECT_FALSE(poisoned);
  EXPECT_OK(CurrentStream(0).value()->Synchronize());
}

TEST(Subject, Hangs) {
  Stream& stream = *CurrentStream(0).value();
  gpu_double::Hang(0);
  ASSERT_OK(stream.SignalEnd());
  cudaStreamSynchronize(stream.get());
}

TEST(Subject, FollowsAHang) { ExpectAFreshGpu(); }

TEST(Subject, Crashes) { std::abort(); }

TEST(Subject, FollowsACrash) { ExpectAFreshGpu(); }

TEST(Subject, PoisonsItsProcess) {
  poisoned = true;
  FAIL() << "an illegal memory access";
}

TEST(Subject, FollowsAPoisoning) { ExpectAFreshGpu(); }

}  // namespace
}  // namespace pardev::internal::cuda
