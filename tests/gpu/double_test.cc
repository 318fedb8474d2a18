// The double must notice each mistake that it is there to catch.

#include <cuda_runtime_api.h>

#include <csignal>
#include <memory>
#include <string>

#include "gmock/gmock.h"
#include "gpu/buffer.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gtest/gtest.h"
#include "tests/gpu/fixture.h"
#include "tests/gpu/test_kernels.h"
#include "tests/gpu_double/control.h"
#include "tests/gpu_double/extension.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::cuda {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

void ExpectViolation(const std::string& phrase) {
  EXPECT_THAT(gpu_double::TakeViolations(), ElementsAre(HasSubstr(phrase)));
}

class Double : public ::testing::Test {
 protected:
  const std::shared_ptr<Stream> stream_ = NewStream(0);
  const Buffer buffer_ = Buffer::Allocate(*stream_, 512).value();
};

TEST_F(Double, RunsWorkLaterAndInOrder) {
  std::string order;
  gpu_double::Hang(0);
  gpu_double::Enqueue(stream_->get(), [&] { order += 'a'; });
  gpu_double::Enqueue(stream_->get(), [&] { order += 'b'; });
  EXPECT_EQ(cudaStreamQuery(stream_->get()), cudaErrorNotReady);
  EXPECT_EQ(order, "");
  gpu_double::Resume(0);
  ASSERT_OK(stream_->Synchronize());
  EXPECT_EQ(order, "ab");
}

TEST_F(Double, NewMemoryIsNotZero) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 4), cudaSuccess);
  int value = 0;
  ASSERT_OK(Download(*stream_, &value, memory, 4));
  EXPECT_EQ(value, -1);
}

TEST_F(Double, RefusesALaunchWithTheWrongGpuCurrent) {
  const DeviceScope scope(1);
  EXPECT_NE(cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, stream_->get()),
            cudaSuccess);
  ExpectViolation("not the current one");
}

TEST_F(Double, RefusesAnEventOfAnotherGpu) {
  EXPECT_FALSE(Event::Create(1)->Record(*stream_).ok());
  ExpectViolation("another GPU");
}

TEST_F(Double, RefusesDefaultAndDestroyedStreams) {
  EXPECT_NE(cudaMemsetAsync(buffer_.get(), 0, 4, nullptr), cudaSuccess);
  ExpectViolation("default stream");
  cudaStream_t destroyed = nullptr;
  cudaStreamCreateWithFlags(&destroyed, cudaStreamNonBlocking);
  cudaStreamDestroy(destroyed);
  EXPECT_NE(cudaStreamQuery(destroyed), cudaSuccess);
  ExpectViolation("does not exist");
}

TEST_F(Double, RefusesCallsFromACallback) {
  const auto callback = [](void* memory) { cudaFree(memory); };
  ASSERT_EQ(cudaLaunchHostFunc(stream_->get(), callback, buffer_.get()),
            cudaSuccess);
  ASSERT_OK(stream_->Synchronize());
  ExpectViolation("callback");
}

TEST_F(Double, RefusesToSynchronizeWhileACollectiveIsPending) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 4), cudaSuccess);
  gpu_double::Hang(0);
  gpu_double::Enqueue(stream_->get(),
                      [pending = gpu_double::MarkCollectivePending()] {});
  cudaFree(memory);
  ExpectViolation("cudaFree may deadlock");
  cudaDeviceSynchronize();
  ExpectViolation("cudaDeviceSynchronize may deadlock");
  cudaStreamSynchronize(stream_->get());
  ExpectViolation("cudaStreamSynchronize may deadlock");
  gpu_double::Resume(0);
  ASSERT_OK(stream_->Synchronize());
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST_F(Double, RefusesToLoadCodeDuringACollective) {
  static char module = 0;
  const auto pending = gpu_double::MarkCollectivePending();
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, &module);
  ExpectViolation("loads code");
  EXPECT_OK(AddIndex(*stream_, Data(buffer_), 1));
}

TEST_F(Double, RefusesToOverfillAStream) {
  gpu_double::Hang(0);
  for (int i = 0; i < 1100; ++i) ASSERT_OK(stream_->MarkEnd());
  ExpectViolation("queue is full");
}

TEST_F(Double, RefusesFreedMemory) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 4), cudaSuccess);
  ASSERT_EQ(cudaFree(memory), cudaSuccess);
  EXPECT_FALSE(AddIndex(*stream_, static_cast<int*>(memory), 1).ok());
  ExpectViolation("freed memory");
  EXPECT_FALSE(Copy(*stream_, buffer_.get(), memory, 4).ok());
  ExpectViolation("freed memory");
  EXPECT_NE(cudaFree(memory), cudaSuccess);
  ExpectViolation("not a live allocation");
}

TEST_F(Double, RefusesPageableMemoryOverrunsAndOverlaps) {
  const int host = 0;
  EXPECT_FALSE(Copy(*stream_, buffer_.get(), &host, 4).ok());
  ExpectViolation("pageable");
  EXPECT_FALSE(Fill(*stream_, buffer_.get(), 0, 513).ok());
  ExpectViolation("past an allocation");
  EXPECT_FALSE(Copy(*stream_, Data(buffer_) + 1, buffer_.get(), 8).ok());
  ExpectViolation("overlap");
}

TEST_F(Double, RefusesAPeersMemoryWithoutAccess) {
  EXPECT_FALSE(AddIndex(*NewStream(3), Data(buffer_), 1).ok());
  ExpectViolation("without peer access");
}

TEST_F(Double, DropsWorkAfterAStickyError) {
  bool ran = false;
  gpu_double::Hang(0);
  gpu_double::FailNextKernel(0);
  ASSERT_OK(AddIndex(*stream_, Data(buffer_), 1));
  gpu_double::Enqueue(stream_->get(), [&] { ran = true; });
  gpu_double::Resume(0);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaStreamQuery(stream_->get()), cudaErrorIllegalAddress);
  EXPECT_FALSE(ran);
}

TEST_F(Double, CrashesAHostThatTouchesDeviceMemory) {
  if (!gpu_double::GuardsDeviceMemory()) GTEST_SKIP() << "no protection keys";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        std::signal(SIGSEGV, SIG_DFL);  // Not a sanitizer's handler.
        *Data<volatile int>(buffer_) = 1;
      },
      ::testing::KilledBySignal(SIGSEGV), "");
}

// Run by a CTest test of its own, which expects it to fail.
TEST_F(Double, DISABLED_LeavesAViolation) { cudaStreamQuery(nullptr); }

}  // namespace
}  // namespace pardev::internal::cuda
