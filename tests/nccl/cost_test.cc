// What a call of the NCCL back end costs, as far as the double can count it.

#include <atomic>
#include <barrier>
#include <cstddef>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "collectives/nccl/op_builder.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "tests/gpu_double/control.h"
#include "tests/gpu_double/nccl_control.h"
#include "tests/nccl/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

TEST(NcclCostTest, ARepeatedCallIsInlineWithNoEventOrLookUp) {
  const auto others = [] {
    return gpu_double::CallCount("cudaEventRecord") +
           gpu_double::CallCount("cudaStreamWaitEvent") +
           gpu_double::CallCount("cuStreamWaitValue64") +
           gpu_double::CallCount("cudaPointerGetAttributes");
  };
  std::barrier together(2);
  OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
    const GpuFloats x({1});
    ASSERT_OK(me.AllReduce(x.data(), x.data(), x.spec));
    together.arrive_and_wait();
    const int before = others();
    static thread_local bool is_caller = false;
    is_caller = true;
    gpu_double::BeforeCall("ncclAllReduce", [] { EXPECT_TRUE(is_caller); });
    together.arrive_and_wait();
    for (int i = 0; i < 10; ++i) {
      ASSERT_OK(me.AllReduce(x.data(), x.data(), x.spec));
    }
    together.arrive_and_wait();
    EXPECT_EQ(others(), before);
    together.arrive_and_wait();
    EXPECT_EQ(x.Read().value(), Floats{1 << 11});
  });
}

// One rank's launch is held until the other's call has returned.
TEST(NcclCostTest, TheRanksMeetOnlyOnce) {
  std::atomic<bool> returned = false;
  std::barrier ready(2, [&]() noexcept {
    gpu_double::BeforeCall("ncclAllReduce",
                           [&] { WaitUntil([&] { return returned.load(); }); });
  });
  OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x({1});
    ready.arrive_and_wait();
    EXPECT_OK(me.AllReduce(x.data(), x.data(), x.spec));
    returned = true;
  });
}

TEST(NcclCostTest, APieceMovesWhileTheOneBeforeIsReduced) {
  const size_t usual = internal::nccl::piece_bytes.exchange(512);
  const absl::Cleanup restore = [&] { internal::nccl::piece_bytes = usual; };
  int ended = 0;
  std::barrier ready(2, [&]() noexcept {
    ended = gpu_double::EndedNcclKernels();
    gpu_double::HangKernels(true);
  });
  OnNcclRanks(Way::kFactory, 2, [&](Communicator& me) {
    ExpectSumWorks(me);
    const GpuFloats x(Floats(1024, 0));
    ready.arrive_and_wait();
    ASSERT_OK(me.AllReduce(x.data(), x.data(), {DType::kBFloat16, {2048}}));
    WaitUntil([&] { return gpu_double::EndedNcclKernels() >= ended + 4; });
    gpu_double::HangKernels(false);
    EXPECT_EQ(x.Read().value(), Floats(1024, 0));
  });
}

}  // namespace
}  // namespace pardev::test
