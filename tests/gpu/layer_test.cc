#include <cuda_runtime_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <memory>
#include <numeric>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/shared_library.h"
#include "gmock/gmock.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gtest/gtest.h"
#include "pardev/collectives/float16.h"
#include "tests/gpu/fixture.h"
#include "tests/gpu/test_kernels.h"
#include "tests/gpu_double/control.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::cuda {
namespace {

using ::testing::ElementsAre;
using Ints = std::vector<int>;

constexpr absl::Duration kShort = absl::Milliseconds(20);
constexpr absl::Duration kLong = absl::Seconds(60);
constexpr size_t kMiB = 1 << 20;

Ints Iota(size_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

TEST(CudaDevice, NamesTheGpuThatIsMissing) {
  EXPECT_OK(CheckDevice(0));
  EXPECT_ERROR(CheckDevice(-1), kNotFound, "gpu:-1");
  EXPECT_ERROR(CurrentStream(99), kNotFound, "gpu:99", "CUDA sees");
}

TEST(CudaDevice, SaysThatThereIsNoDriver) {
  PARDEV_REQUIRE_DOUBLE();
  gpu_double::SetGpuCount(0);
  EXPECT_EQ(DeviceCount(), 0);
  EXPECT_EQ(CheckDevice(0).message(),
            "gpu:0 is not available: no NVIDIA driver is installed");
}

TEST(CudaDevice, LeavesTheCallersGpuCurrent) {
  PARDEV_REQUIRE_GPUS(2);
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  const auto stream = NewStream(1);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints{5, 5}));
  ASSERT_OK(AddIndex(*stream, Data(buffer), 2));
  EXPECT_THAT(ToHost(*stream, buffer).value(), ElementsAre(5, 6));
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 0);
}

TEST(CudaDevice, MakesNoContextOnAnUnusedGpu) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream(1);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints{5}));
  EXPECT_THAT(ToHost(*stream, buffer).value(), ElementsAre(5));
  EXPECT_FALSE(gpu_double::HasContext(0));
}

TEST(CudaDevice, ANewThreadCanSignal) {
  const auto stream = NewStream(0);
  std::jthread([&] { EXPECT_OK(stream->SignalEnd()); }).join();
}

TEST(CudaDevice, KernelsReachAPeer) {
  PARDEV_REQUIRE_GPUS(2);
  if (!EnablePeerAccess(1, 0).value()) GTEST_SKIP() << "needs peer access";
  EXPECT_TRUE(EnablePeerAccess(1, 0).value());
  const auto owner = NewStream(0);
  const auto peer = NewStream(1);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*owner, Ints{5, 5}));
  ASSERT_OK(buffer.Write(*peer));
  ASSERT_OK(AddIndex(*peer, Data(buffer), 2));
  EXPECT_THAT(ToHost(*owner, buffer).value(), ElementsAre(5, 6));
}

TEST(CudaDevice, AChildOfForkGetsErrors) {
  const auto stream = NewStream();
  ASSERT_OK_AND_ASSIGN(Buffer buffer, ToGpu(*stream, Ints{1}));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused =
        absl::IsFailedPrecondition(CurrentStream(0).status()) &&
        absl::IsFailedPrecondition(stream->Synchronize()) &&
        absl::IsFailedPrecondition(ToHost(*stream, buffer).status());
    buffer = Buffer();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(CudaLibrary, SaysWhatIsMissing) {
  constexpr char kVariable[] = "PARDEV_TEST_LIBRARY";
  EXPECT_ERROR(SharedLibrary::Open("libabsent.so", kVariable),
               kFailedPrecondition, "libabsent.so", kVariable);
  setenv(kVariable, "libm.so.6", /*replace=*/1);
  const auto library = SharedLibrary::Open("libabsent.so", kVariable);
  unsetenv(kVariable);
  ASSERT_OK(library);
  double (*function)(double) = nullptr;
  EXPECT_ERROR(library->Find("absent", function), kFailedPrecondition,
               "libm.so.6", "absent");
  ASSERT_OK(library->Find("sqrt", function));
  EXPECT_EQ(function(9), 3);
}

TEST(CudaKernels, ForEachVisitsEachIndexOnce) {
  const auto stream = NewStream();
  for (const size_t count : {0, 1, 255, 256, 257, 100003}) {
    // The extra value must stay as it is.
    ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints(count + 1)));
    ASSERT_OK(AddIndex(*stream, Data(buffer), count));
    Ints expected = Iota(count);
    expected.push_back(0);
    EXPECT_EQ(ToHost(*stream, buffer).value(), expected) << count;
  }
}

TEST(CudaKernels, ReduceRowsSumsEachRow) {
  const auto stream = NewStream();
  constexpr int64_t kRows = 3;
  for (const int64_t length : {0, 1, 255, 257, 5000}) {
    ASSERT_OK_AND_ASSIGN(const Buffer in, ToGpu(*stream, Iota(kRows * length)));
    ASSERT_OK_AND_ASSIGN(const Buffer sums,
                         Buffer::Allocate(*stream, kRows * sizeof(int64_t)));
    ASSERT_OK(SumRows(*stream, Data(in), kRows, length, Data<int64_t>(sums)));
    const int64_t first = length * (length - 1) / 2;
    EXPECT_THAT(ToHost<int64_t>(*stream, sums).value(),
                ElementsAre(first, first + length * length,
                            first + 2 * length * length));
  }
}

TEST(CudaKernels, RoundToSixteenBitsAsTheCpuDoes) {
  std::vector<uint32_t> bits;
  std::vector<uint32_t> expected;
  for (uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const uint32_t low : {0x1000, 0x8000, 0xF001}) {
      const auto value =
          std::bit_cast<float>(bits.emplace_back(high << 16 | low));
      expected.push_back(
          std::bit_cast<uint32_t>(Float16::FromFloat(value).ToFloat()));
      expected.push_back(
          std::bit_cast<uint32_t>(BFloat16::FromFloat(value).ToFloat()));
    }
  }
  const auto stream = NewStream();
  ASSERT_OK_AND_ASSIGN(const Buffer in, ToGpu(*stream, bits));
  ASSERT_OK_AND_ASSIGN(const Buffer out,
                       Buffer::Allocate(*stream, 2 * in.size()));
  ASSERT_OK(
      RoundToHalves(*stream, Data<float>(in), bits.size(), Data<float>(out)));
  EXPECT_EQ(ToHost<uint32_t>(*stream, out).value(), expected);
}

TEST(CudaTransfer, MovesMoreThanTheStagingMemoryHolds) {
  gpu_double::Delay(0, std::chrono::milliseconds(2));
  const auto stream = NewStream();
  const Ints values = Iota(5 * kMiB + 3);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, values));
  EXPECT_EQ(ToHost(*stream, buffer).value(), values);
}

TEST(CudaTransfer, ATimedOutDownloadLeavesTheHostAlone) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream();
  gpu_double::Hang(0);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints{7}));
  int value = 0;
  EXPECT_ERROR(Download(*stream, &value, buffer, kShort), kDeadlineExceeded,
               "gpu:0", "20ms");
  gpu_double::Resume(0);
  EXPECT_THAT(ToHost(*stream, buffer).value(), ElementsAre(7));
  EXPECT_EQ(value, 0);
}

TEST(CudaTransfer, AnUploadToAHungGpuTimesOut) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream();
  const std::vector<char> bytes(9 * kMiB);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer,
                       Buffer::Allocate(*stream, bytes.size()));
  gpu_double::Hang(0);
  EXPECT_ERROR(
      Upload(*stream, buffer.get(), bytes.data(), bytes.size(), kShort),
      kDeadlineExceeded);
}

TEST(CudaStream, EachThreadHasItsOwnAndBuffersKeepItAlive) {
  Stream* const mine = CurrentStream(0).value();
  EXPECT_EQ(CurrentStream(0).value(), mine);
  gpu_double::Delay(0, std::chrono::milliseconds(5));
  Buffer buffer;
  std::thread([&] {
    Stream* const theirs = CurrentStream(0).value();
    EXPECT_NE(theirs, mine);
    buffer = ToGpu(*theirs, Ints{1, 1}).value();
    EXPECT_OK(AddIndex(*theirs, Data(buffer), 2));
  }).join();
  EXPECT_THAT(ToHost(*mine, buffer).value(), ElementsAre(1, 2));
}

TEST(CudaStream, AThreadSwapsBetweenTwo) {
  std::thread([] {
    Stream* const first = CurrentStream(0).value();
    EXPECT_EQ(SpareStream(0), nullptr);
    ASSERT_OK(SwapCurrentStream(0));
    EXPECT_NE(CurrentStream(0).value(), first);
    EXPECT_EQ(SpareStream(0), first);
    ASSERT_OK(SwapCurrentStream(0));
    EXPECT_EQ(CurrentStream(0).value(), first);
  }).join();
}

struct Monitor : StreamMonitor {
  absl::Status Poll() override {
    ++polls;
    return broken ? absl::AbortedError("link down") : absl::OkStatus();
  }
  void OnTimeout(const absl::Status& /*error*/) override { ++timeouts; }

  std::atomic<bool> broken = false;
  std::atomic<int> polls = 0;
  std::atomic<int> timeouts = 0;
};

TEST(CudaStream, AWaitEndsByDeadlineInterruptOrMonitor) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream(0);
  const auto waiter = NewStream(1);
  auto monitor = std::make_shared<Monitor>();
  stream->AddMonitor(monitor);
  gpu_double::Hang(0);
  EXPECT_ERROR(stream->Synchronize(kShort), kDeadlineExceeded, "gpu:0");
  EXPECT_EQ(monitor->timeouts, 1);
  ASSERT_OK(waiter->WaitFor(*stream));
  EXPECT_ERROR(waiter->Synchronize(kShort), kDeadlineExceeded, "gpu:1");
  EXPECT_EQ(monitor->timeouts, 2);
  EXPECT_ERROR(
      stream->Synchronize(kLong, [] { return absl::CancelledError(); }),
      kCancelled);
  monitor->broken = true;
  EXPECT_ERROR(stream->Synchronize(kLong), kAborted, "link down");
  EXPECT_ERROR(stream->Drain(kShort), kDeadlineExceeded);
  gpu_double::Resume(0);
  EXPECT_OK(stream->Drain(kLong));
  EXPECT_OK(waiter->Synchronize(kLong));
  monitor.reset();
  EXPECT_OK(stream->Synchronize(kLong));
}

TEST(CudaStream, TheHostStopsBeforeTheQueueIsFull) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream();
  const auto monitor = std::make_shared<Monitor>();
  monitor->broken = true;
  stream->AddMonitor(monitor);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, Buffer::Allocate(*stream, 4));
  gpu_double::Hang(0);
  absl::Status status;
  for (int i = 0; i < 1000 && status.ok(); ++i) {
    status = AddIndex(*stream, Data(buffer), 1);
  }
  EXPECT_ERROR(status, kAborted);
  EXPECT_LE(gpu_double::CallCount("cudaLaunchKernel"), 256);
}

TEST(CudaStream, AFaultIsReportedAtTheNextRead) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream();
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints{1}));
  gpu_double::FailNextKernel(0);
  ASSERT_OK(AddIndex(*stream, Data(buffer), 1));
  EXPECT_ERROR(ToHost(*stream, buffer), kInternal, "illegal memory access",
               "process restarts");
}

TEST(CudaStream, AFailedLaunchDoesNotLast) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream();
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints{1, 1}));
  gpu_double::FailCall("cudaLaunchKernel", cudaErrorLaunchOutOfResources);
  EXPECT_ERROR(AddIndex(*stream, Data(buffer), 2), kInternal, "gpu:0", "701");
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  ASSERT_OK(AddIndex(*stream, Data(buffer), 2));
  EXPECT_THAT(ToHost(*stream, buffer).value(), ElementsAre(1, 2));
}

TEST(CudaStream, AFailureSpoilsExactlyWhatFollowsFromIt) {
  const auto stream = NewStream();
  const auto other = NewStream();
  ASSERT_OK_AND_ASSIGN(const Buffer input, ToGpu(*stream, Ints{1}));
  ASSERT_OK_AND_ASSIGN(const Buffer output, ToGpu(*stream, Ints{2}));
  ASSERT_OK_AND_ASSIGN(const Buffer unrelated, ToGpu(*other, Ints{3}));

  const Stream::Position since = stream->Advance();
  ASSERT_OK(NoteWrite(*stream, Data<char>(output) + 1));
  ASSERT_OK_AND_ASSIGN(const Buffer later, ToGpu(*stream, Ints{4}));
  ASSERT_OK_AND_ASSIGN(const Buffer copy, Buffer::Allocate(*other, 4));
  ASSERT_OK(output.Read(*other));
  ASSERT_OK(Copy(*other, copy.get(), output.get(), 4));

  stream->Fail(absl::AbortedError("stopped"), since);
  EXPECT_ERROR(stream->Synchronize(), kAborted, "stopped");
  stream->Recover();
  EXPECT_OK(stream->Synchronize());
  for (Stream* reader : {stream.get(), other.get()}) {
    for (const Buffer* spoiled : {&output, &later, &copy}) {
      EXPECT_ERROR(ToHost(*reader, *spoiled), kAborted, "stopped");
    }
    EXPECT_THAT(ToHost(*reader, input).value(), ElementsAre(1));
    EXPECT_THAT(ToHost(*reader, unrelated).value(), ElementsAre(3));
  }
  ASSERT_OK(output.Write(*other));
  ASSERT_OK(Fill(*other, output.get(), 0, 4));
  EXPECT_THAT(ToHost(*stream, output).value(), ElementsAre(0));
}

TEST(CudaStream, AFailureDuringAnUpdateIsNotForgotten) {
  PARDEV_REQUIRE_DOUBLE();
  const auto writer = NewStream();
  const auto updater = NewStream();
  const Stream::Position since = writer->Advance();
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*writer, Ints{1}));
  ASSERT_OK(buffer.Read(*updater));
  gpu_double::BeforeCall("cudaStreamWaitEvent", [&] {
    writer->Fail(absl::AbortedError("stopped"), since);
  });
  EXPECT_ERROR(buffer.Update(*updater), kAborted, "stopped");
  EXPECT_ERROR(buffer.status(), kAborted, "stopped");
}

TEST(CudaStream, AFailureEndsAReadThatIsWaiting) {
  PARDEV_REQUIRE_DOUBLE();
  const auto stream = NewStream(0);
  const auto monitor = std::make_shared<Monitor>();
  stream->AddMonitor(monitor);
  gpu_double::Hang(0);
  const Stream::Position since = stream->Advance();
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream, Ints{1}));
  const std::jthread reader(
      [&] { EXPECT_ERROR(ToHost(*NewStream(1), buffer), kAborted); });
  while (monitor->polls == 0) absl::SleepFor(absl::Milliseconds(1));
  stream->Fail(absl::AbortedError("stopped"), since);
}

class CudaBuffer : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(ReleaseCachedMemory(0, kLong)); }
  void TearDown() override {
    SetMemoryLimit(0, std::numeric_limits<size_t>::max());
  }

  const std::shared_ptr<Stream> stream_ = NewStream();
};

TEST_F(CudaBuffer, AStreamReusesItsOwnMemoryAtOnce) {
  gpu_double::Hang(0);
  const void* const first = ToGpu(*stream_, Ints(1000))->get();
  const size_t reserved = GetMemoryUse(0).reserved;
  EXPECT_EQ(ToGpu(*stream_, Ints(1001))->get(), first);
  EXPECT_EQ(GetMemoryUse(0).reserved, reserved);
  EXPECT_EQ(GetMemoryUse(0).in_use, 0);
}

TEST_F(CudaBuffer, MemoryIsNotReusedWhileAnotherStreamNeedsIt) {
  PARDEV_REQUIRE_DOUBLE();
  const auto reader = NewStream(1);
  ASSERT_OK_AND_ASSIGN(Buffer buffer, ToGpu(*stream_, Ints{1}));
  ASSERT_OK_AND_ASSIGN(const Buffer copy, Buffer::Allocate(*reader, 4));
  const void* const address = buffer.get();
  gpu_double::Hang(1);
  ASSERT_OK(buffer.Read(*reader));
  ASSERT_OK(Copy(*reader, copy.get(), address, 4));
  buffer = Buffer();
  ASSERT_OK_AND_ASSIGN(const Buffer next, ToGpu(*stream_, Ints{2}));
  ASSERT_OK(stream_->Synchronize());
  gpu_double::Resume(1);
  EXPECT_THAT(ToHost(*reader, copy).value(), ElementsAre(1));
  EXPECT_EQ(ToGpu(*stream_, Ints{3})->get(), address);
}

TEST_F(CudaBuffer, AWriteWaitsForTheReaders) {
  PARDEV_REQUIRE_GPUS(2);
  const auto reader = NewStream(1);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream_, Ints{1}));
  ASSERT_OK_AND_ASSIGN(const Buffer copy, Buffer::Allocate(*reader, 4));
  gpu_double::Delay(1, std::chrono::milliseconds(20));
  ASSERT_OK(buffer.Read(*reader));
  ASSERT_OK(Copy(*reader, copy.get(), buffer.get(), 4));
  ASSERT_OK(buffer.Write(*stream_));
  ASSERT_OK(Fill(*stream_, buffer.get(), 0, 4));
  EXPECT_THAT(ToHost(*reader, copy).value(), ElementsAre(1));
}

TEST_F(CudaBuffer, TheCacheMakesRoomUnderTheLimit) {
  SetMemoryLimit(0, 4 * kMiB);
  ASSERT_OK(Buffer::Allocate(*stream_, 3 * kMiB));
  ASSERT_OK_AND_ASSIGN(const Buffer kept, Buffer::Allocate(*stream_, 2 * kMiB));
  EXPECT_EQ(GetMemoryUse(0).reserved, 2 * kMiB);
  EXPECT_ERROR(Buffer::Allocate(*stream_, 3 * kMiB), kResourceExhausted,
               "gpu:0", "limit");
}

TEST_F(CudaBuffer, RunningOutOfMemoryDoesNotLast) {
  for (const size_t bytes : {size_t{1} << 45, ~size_t{0}}) {
    EXPECT_ERROR(Buffer::Allocate(*stream_, bytes), kResourceExhausted,
                 "gpu:0");
  }
  EXPECT_EQ(GetMemoryUse(0).reserved, 0);
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, ToGpu(*stream_, Ints{1}));
  EXPECT_THAT(ToHost(*stream_, buffer).value(), ElementsAre(1));
}

TEST_F(CudaBuffer, NothingIsFreedWhileAnyGpuIsBusy) {
  PARDEV_REQUIRE_DOUBLE();
  ASSERT_OK(Buffer::Allocate(*stream_, kMiB));
  const auto busy = NewStream(1);
  gpu_double::Hang(1);
  ASSERT_OK(busy->WaitFor(*stream_));
  EXPECT_ERROR(ReleaseCachedMemory(0, kShort), kDeadlineExceeded);
  EXPECT_EQ(GetMemoryUse(0).reserved, kMiB);
  gpu_double::Resume(1);
  EXPECT_OK(ReleaseCachedMemory(0, kLong));
  EXPECT_EQ(GetMemoryUse(0).reserved, 0);
}

TEST_F(CudaBuffer, ThreadsShareTheCacheWithoutMixingValues) {
  ASSERT_OK_AND_ASSIGN(const Buffer shared, ToGpu(*stream_, Ints{10, 10}));
  std::vector<std::jthread> threads(4);
  for (int id = 0; id < 4; ++id) {
    threads[id] = std::jthread([&, id] {
      Stream& own = *CurrentStream(0).value();
      for (int i = 0; i < 100; ++i) {
        ASSERT_OK_AND_ASSIGN(const Buffer mine, ToGpu(own, Ints{id, i, 0, 0}));
        ASSERT_OK(shared.Read(own));
        ASSERT_OK(Copy(own, Data(mine) + 2, shared.get(), shared.size()));
        if (i % 3 != 0) continue;
        ASSERT_THAT(ToHost(i % 2 == 0 ? own : *stream_, mine).value(),
                    ElementsAre(id, i, 10, 10));
      }
    });
  }
}

}  // namespace
}  // namespace pardev::internal::cuda
