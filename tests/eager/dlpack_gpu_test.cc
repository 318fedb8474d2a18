#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "hosts/eager/dlpack/abi.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/hosts/eager/dlpack.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/dlpack_fixture.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

// Plays another library, which has its own stream and six floats on the GPU.
class DLPackGpuTest : public EagerTest {
 protected:
  static constexpr size_t kBytes = 6 * sizeof(float);

  void SetUp() override {
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking),
              cudaSuccess);
    ASSERT_EQ(cudaMalloc(&memory_, kBytes), cudaSuccess);
  }

  void TearDown() override {
    EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
    EXPECT_EQ(cudaFree(memory_), cudaSuccess);
    EXPECT_EQ(cudaStreamDestroy(stream_), cudaSuccess);
  }

  // Copies a tensor to `memory_` late enough for unordered work to overtake it,
  // and lets go of the tensor at once.
  void FillSlowly() {
    const auto exported =
        Consume(ToDLPack(Must(MakeTensor<float>(*gpu_, {0, 1, 2, 3, 4, 5})),
                         {.stream = stream_}));
    ASSERT_EQ(exported->array.location.memory, dlpack::Memory::kCuda);
    const auto pause = [](void* /*unused*/) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    };
    ASSERT_EQ(cudaLaunchHostFunc(stream_, pause, nullptr), cudaSuccess);
    ASSERT_EQ(cudaMemcpyAsync(memory_, exported->array.data, kBytes,
                              cudaMemcpyDefault, stream_),
              cudaSuccess);
  }

  Tensor Import(Producer& producer) {
    producer.managed.array.location.memory = dlpack::Memory::kCuda;
    return Must(FromDLPack(producer.versioned(), *gpu_, stream_));
  }

  std::shared_ptr<Device> gpu_ = Must(context_->FindDevice("gpu:0"));
  cudaStream_t stream_ = nullptr;
  void* memory_ = nullptr;
};

TEST_F(DLPackGpuTest, BothDirectionsAreOrderedWithTheOtherStream) {
  FillSlowly();
  // This takes the exported tensor's block.
  const Tensor other = Must(ops::Fill(*gpu_, {DType::kFloat32, {6}}, 9));
  Producer producer(memory_, {2, 3});
  EXPECT_TRUE(Is(Import(producer), {2, 3}, {0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(producer.deletions, 1);
}

TEST_F(DLPackGpuTest, AConsumerMayDestroyItsStreamFirst) {
  cudaStream_t brief = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&brief, cudaStreamNonBlocking),
            cudaSuccess);
  auto exported =
      Consume(ToDLPack(Must(MakeTensor<float>(*gpu_, {1})), {.stream = brief}));
  ASSERT_EQ(cudaStreamDestroy(brief), cudaSuccess);
  exported = nullptr;
  EXPECT_OK(gpu_->Synchronize());
}

TEST_F(DLPackGpuTest, ReadsStridedMemory) {
  FillSlowly();
  Producer producer(static_cast<float*>(memory_) + 3, {3, 2}, {1, -3});
  EXPECT_TRUE(Is(Import(producer), {3, 2}, {3, 0, 4, 1, 5, 2}));
}

TEST_F(DLPackGpuTest, WritesAfterTheOtherStream) {
  FillSlowly();
  Producer producer(memory_, {2});
  producer.managed.array.location.memory = dlpack::Memory::kCuda;
  const auto array = Must(dlpack::ForeignArray::Adopt(
      Consume(producer.versioned()), {std::shared_ptr<void>(), stream_}));
  EXPECT_ERROR(array.CheckAssignableFrom(*cpu0_), kInvalidArgument, "GPU 0");
  ASSERT_OK(array.Assign(Must(MakeTensor<float>(*gpu_, {7, 8}))));
  Producer whole(memory_, {6});
  EXPECT_TRUE(Is(Import(whole), {6}, {7, 8, 2, 3, 4, 5}));
}

TEST_F(DLPackGpuTest, CopiesToAndFromTheHost) {
  std::vector<float> values = {1, 2, 3};
  Producer producer(values.data(), {2}, {2});
  const Tensor x = Must(FromDLPack(producer.versioned(), *gpu_));
  const auto exported = Consume(ToDLPack(x, {.to_host = true}));
  EXPECT_EQ(exported->array.location.memory, dlpack::Memory::kHost);
  EXPECT_EQ(static_cast<float*>(exported->array.data)[1], 3);
}

}  // namespace
}  // namespace pardev::testing
