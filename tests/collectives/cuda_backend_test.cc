// The CUDA back end: the conformance suite, its kernel, and failures of CUDA.

#include "collectives/cuda/cuda_backend.h"

#include <cuda_runtime_api.h>

#include <barrier>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/cuda/reduce.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/reference.h"
#include "tests/gpu_double/control.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

namespace cuda = internal::cuda;

using Communicators = std::vector<std::unique_ptr<Communicator>>;

thread_local int this_threads_gpu = 0;

cuda::Stream& MyStream() {
  return *cuda::CurrentStream(this_threads_gpu).value();
}

// For the thread that made it.
class GpuBuffer : public Buffer {
 public:
  explicit GpuBuffer(size_t size)
      : memory_(cuda::Buffer::Allocate(MyStream(), size).value()) {}

  std::byte* data() override { return static_cast<std::byte*>(memory_.get()); }
  void Upload(size_t offset, ByteView bytes) override {
    EXPECT_OK(
        cuda::Upload(MyStream(), data() + offset, bytes.data(), bytes.size()));
  }
  Bytes Download(size_t offset, size_t size) override {
    Bytes bytes(size, 0);
    EXPECT_OK(cuda::Download(MyStream(), bytes.data(), data() + offset, size));
    return bytes;
  }

 private:
  cuda::Buffer memory_;
};

void OnThreads(const Communicators& group, const std::vector<int>& gpus,
               absl::FunctionRef<void(Communicator&)> body) {
  std::vector<std::jthread> threads;
  threads.reserve(group.size());
  for (const auto& communicator : group) {
    threads.emplace_back([&, end = communicator.get()] {
      this_threads_gpu = gpus[end->rank()];
      body(*end);
    });
  }
}

class GpuBackend : public Backend {
 public:
  std::unique_ptr<Buffer> Allocate(size_t size) const override {
    return std::make_unique<GpuBuffer>(size);
  }

 protected:
  static bool Has(int gpus, size_t bytes) {
    // The double would take minutes over the largest buffers.
    return gpu_double::GpuCount() >= gpus &&
           (bytes == 0 || !gpu_double::IsActive());
  }
};

// Calls only enqueue, as in a parallel device.
class OneGpu : public GpuBackend {
 public:
  bool CanRun(int /*ranks*/, size_t bytes) const override {
    return Has(1, bytes);
  }

  absl::Status RunRanks(
      int ranks, absl::FunctionRef<void(Communicator&)> body) const override {
    const std::vector<int> gpus(ranks, 0);
    PARDEV_RETURN_IF_ERROR(internal::ConnectGpus(gpus));
    OnThreads(internal::CreateCudaCommunicatorSet(
                  gpus, std::vector<std::string>(ranks), absl::Minutes(1),
                  internal::Completion::kEnqueued)
                  .communicators,
              gpus, body);
    return absl::OkStatus();
  }
};

// Ranks share a GPU only if there are too few.
class SeveralGpus : public GpuBackend {
 public:
  bool CanRun(int /*ranks*/, size_t bytes) const override {
    return Has(2, bytes);
  }

  absl::Status RunRanks(
      int ranks, absl::FunctionRef<void(Communicator&)> body) const override {
    std::vector<int> gpus(ranks);
    for (int i = 0; i < ranks; ++i) gpus[i] = i % gpu_double::GpuCount();
    PARDEV_ASSIGN_OR_RETURN(const Communicators group,
                            CreateCudaCommunicators(gpus));
    OnThreads(group, gpus, body);
    return absl::OkStatus();
  }
};

// The double is slow, so there the two share the numbers of ranks between them.
template <typename BackendType>
auto Sweeps(const std::vector<int>& ranks_on_double) {
  return ::testing::Combine(
      ::testing::Values(FactoryOf<BackendType>()),
      ::testing::ValuesIn(gpu_double::IsActive() ? ranks_on_double
                                                 : std::vector{1, 2, 3, 4, 7}));
}

INSTANTIATE_TEST_SUITE_P(OneGpu, SweepTest, Sweeps<OneGpu>({1, 2}));
INSTANTIATE_TEST_SUITE_P(SeveralGpus, SweepTest, Sweeps<SeveralGpus>({3}));
INSTANTIATE_TEST_SUITE_P(OneGpu, ValueTest,
                         ::testing::Values(FactoryOf<OneGpu>()));
INSTANTIATE_TEST_SUITE_P(SeveralGpus, ValueTest,
                         ::testing::Values(FactoryOf<SeveralGpus>()));

// Reduces to every input, in place. Their alignments differ.
void CheckKernel(DType dtype, Reduction reduction, int ranks) {
  constexpr size_t kCount = 45;
  const std::vector<Bytes> inputs = RandomInputs(dtype, ranks, kCount);
  const Bytes expected = ReferenceReduce(dtype, reduction, inputs);
  Bytes joined;
  Bytes repeated;
  for (const Bytes& input : inputs) {
    joined += input;
    repeated += expected;
  }
  GpuBuffer buffer(joined.size());
  buffer.Upload(0, joined);
  std::vector<std::byte*> arrays(ranks);
  for (int i = 0; i < ranks; ++i) {
    arrays[i] = buffer.data() + (i * expected.size());
  }
  ASSERT_OK(cuda::EnqueueReduce(
      MyStream(),
      {dtype, reduction, {arrays.data(), arrays.size()}, arrays, kCount}));
  EXPECT_EQ(FirstDifference(buffer.Download(0, joined.size()), repeated), "")
      << ReductionName(reduction) << " of " << ranks << " " << DTypeName(dtype);
}

TEST(CudaReduceTest, AnyNumberOfRanks) {
  PARDEV_REQUIRE_GPUS(1);
  for (const DType dtype : kTypesWithBytes) {
    for (const Reduction reduction : ReductionsOn(dtype)) {
      for (const int ranks : {1, 2, 32, 33, kMaxDevices}) {
        CheckKernel(dtype, reduction, ranks);
      }
    }
  }
}

constexpr int64_t kElements = 3000;

// What each rank of a new group gets from `call` on a buffer of its own.
std::vector<absl::Status> StatusesOf(
    const std::vector<int>& gpus,
    absl::FunctionRef<absl::Status(Communicator&, void*)> call,
    const CommunicatorOptions& options = {}) {
  std::vector<absl::Status> statuses(gpus.size());
  OnThreads(CreateCudaCommunicators(gpus, options).value(), gpus,
            [&](Communicator& me) {
              GpuBuffer buffer(kElements * sizeof(float));
              statuses[me.rank()] = call(me, buffer.data());
            });
  return statuses;
}

absl::Status Sum(Communicator& me, void* data) {
  return me.AllReduce(data, data, {DType::kFloat32, {kElements}});
}

absl::Status Pass(Communicator& me, void* data) {
  const TensorSpec spec = {DType::kFloat32, {kElements}};
  return me.rank() == 0 ? me.Send(data, spec, 1) : me.Receive(data, spec, 0);
}

// Fails each of the `function` calls that `call` makes, one per group.
void ExpectAllRanksFail(const std::vector<int>& gpus,
                        absl::Status (*call)(Communicator&, void*),
                        const std::string& function) {
  for (int skip = 0;; ++skip) {
    SCOPED_TRACE(absl::StrCat("call ", skip, " of ", function));
    std::barrier together(std::ssize(gpus));
    int calls = 0;
    const auto statuses = StatusesOf(gpus, [&](Communicator& me, void* data) {
      together.arrive_and_wait();
      if (me.rank() == 0) {
        calls = -gpu_double::CallCount(function);
        gpu_double::FailCall(function, cudaErrorInvalidValue, skip);
      }
      together.arrive_and_wait();
      absl::Status status = call(me, data);
      together.arrive_and_wait();
      if (me.rank() == 0) calls += gpu_double::CallCount(function);
      together.arrive_and_wait();
      return status;
    });
    gpu_double::Reset();
    if (calls <= skip) {
      EXPECT_GT(skip, 0);
      for (const absl::Status& status : statuses) EXPECT_OK(status);
      return;
    }
    EXPECT_ERROR(statuses[0], kInternal);
    for (const absl::Status& status : statuses) {
      // A receiver may have its data before the sender's last step fails.
      const bool senders_last_step = call == Pass && skip + 1 == calls;
      if (!senders_last_step) {
        EXPECT_EQ(status, statuses[0]);
      }
    }
  }
}

TEST(CudaFailureTest, AnErrorOnOneRankReachesAll) {
  PARDEV_REQUIRE_DOUBLE();
  for (const char* function :
       {"cudaEventRecord", "cudaStreamWaitEvent", "cudaLaunchKernel"}) {
    ExpectAllRanksFail({0, 1, 0}, Sum, function);
  }
  for (const char* function :
       {"cudaEventRecord", "cudaStreamWaitEvent", "cudaMemcpyAsync"}) {
    ExpectAllRanksFail({0, 1}, Pass, function);
  }
}

TEST(CudaFailureTest, AKernelThatFaultsFailsAllRanks) {
  PARDEV_REQUIRE_DOUBLE();
  gpu_double::FailNextKernel(1);
  for (const absl::Status& status : StatusesOf({0, 1}, Sum)) {
    EXPECT_ERROR(status, kInternal, "illegal");
  }
}

TEST(CudaFailureTest, AGpuThatHangsTimesOut) {
  PARDEV_REQUIRE_DOUBLE();
  gpu_double::Hang(1);
  for (const absl::Status& status :
       StatusesOf({0, 1}, Sum, {.timeout = absl::Milliseconds(200)})) {
    EXPECT_ERROR(status, kDeadlineExceeded);
  }
}

TEST(CudaFailureTest, HostMemoryIsRefused) {
  PARDEV_REQUIRE_GPUS(1);
  std::vector<float> host(kElements);
  for (const auto call : {Sum, Pass}) {
    const auto mistake = [&](Communicator& me, void* data) {
      return call(me, me.rank() == 1 ? host.data() : data);
    };
    for (const absl::Status& status : StatusesOf({0, 0}, mistake)) {
      EXPECT_ERROR(status, kInvalidArgument, "rank 1",
                   "not in the memory of gpu:0");
    }
  }
}

TEST(CudaFailureTest, GpusThatDoNotExist) {
  PARDEV_REQUIRE_GPUS(1);
  EXPECT_ERROR(CreateCudaCommunicators({}), kInvalidArgument, "limit");
  EXPECT_ERROR(CreateCudaCommunicators({0, 99}), kNotFound, "gpu:99");
}

}  // namespace
}  // namespace pardev::test
