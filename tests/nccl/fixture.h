// The two ways to make NCCL communicators, behind one function.

#ifndef PARDEV_TESTS_NCCL_FIXTURE_H_
#define PARDEV_TESTS_NCCL_FIXTURE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "collectives/nccl/nccl_factory.h"
#include "device_thread/notifier.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/nccl_communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "tests/collectives/gpu_buffer.h"
#include "tests/gpu_double/control.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {

using internal::NcclArithmetic;

inline constexpr absl::Duration kLong = absl::Minutes(1);

enum class Way {
  kFactory,  // As a parallel device does.
  kFromId,   // As separate processes do.
};

inline std::string WayName(const ::testing::TestParamInfo<Way>& info) {
  return info.param == Way::kFactory ? "Factory" : "FromId";
}

// Fails the test after a minute.
inline void WaitUntil(absl::FunctionRef<bool()> condition) {
  const absl::Time limit = absl::Now() + absl::Minutes(1);
  while (!condition()) {
    ASSERT_LT(absl::Now(), limit);
    absl::SleepFor(absl::Milliseconds(1));
  }
}

// Runs `body` on one thread per rank, whose GPU has the rank's number.
inline void OnGpus(int ranks, absl::FunctionRef<void(int rank)> body) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  internal::WorkerScope::Prepare();
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([body, rank] {
      // As a replica is, so that it does not spin on a CPU that others need.
      const internal::WorkerScope worker;
      this_threads_gpu = rank;
      body(rank);
    });
  }
}

inline std::unique_ptr<internal::NcclFactory> MakerFor(
    int ranks, NcclArithmetic arithmetic = NcclArithmetic::kWithinRules) {
  std::vector<int> gpus(ranks);
  std::iota(gpus.begin(), gpus.end(), 0);
  return internal::CreateNcclFactory(gpus, arithmetic).value();
}

inline void OnCommunicatorSet(internal::NcclFactory& factory, int ranks,
                              absl::Duration timeout,
                              absl::FunctionRef<void(Communicator&)> body) {
  const internal::CommunicatorSet comms =
      factory.MakeSet(std::vector<std::string>(ranks), timeout);
  OnGpus(ranks, [&](int rank) { body(*comms.communicators[rank]); });
}

inline void OnNcclRanks(
    Way way, int ranks, absl::FunctionRef<void(Communicator&)> body,
    absl::Duration timeout = absl::Minutes(1),
    NcclArithmetic arithmetic = NcclArithmetic::kWithinRules) {
  if (way == Way::kFactory) {
    OnCommunicatorSet(*MakerFor(ranks, arithmetic), ranks, timeout, body);
    return;
  }
  gpu_double::TreatRanksAsProcesses();
  const NcclId id = CreateNcclId().value();
  const NcclOptions options = {
      .communicator = {.timeout = timeout},
      .deterministic = arithmetic == NcclArithmetic::kRankOrder,
      .native_reductions = arithmetic == NcclArithmetic::kNative};
  OnGpus(ranks, [&](int rank) {
    ASSERT_OK_AND_ASSIGN(
        const std::unique_ptr<Communicator> communicator,
        CreateNcclCommunicator(id, rank, ranks, rank, options));
    body(*communicator);
  });
}

using Floats = std::vector<float>;

// Floats on this thread's GPU.
class GpuFloats {
 public:
  explicit GpuFloats(const Floats& values)
      : spec{DType::kFloat32, {static_cast<int64_t>(values.size())}},
        memory_(internal::cuda::Buffer::Allocate(MyStream(),
                                                 values.size() * sizeof(float))
                    .value()) {
    EXPECT_OK(internal::cuda::Upload(MyStream(), data(), values.data(),
                                     memory_.size()));
    EXPECT_OK(MyStream().Synchronize());
  }

  void* data() const { return memory_.get(); }
  const internal::cuda::Buffer& memory() const { return memory_; }

  absl::StatusOr<Floats> Read(absl::Duration timeout = absl::Minutes(1)) const {
    Floats values(spec.shape[0]);
    PARDEV_RETURN_IF_ERROR(
        internal::cuda::Download(MyStream(), values.data(), memory_, timeout));
    return values;
  }

  const TensorSpec spec;

 private:
  internal::cuda::Buffer memory_;
};

// Reduces in place, and reads the result.
inline absl::StatusOr<Floats> AllReduce(Communicator& me, const Floats& values,
                                        Reduction reduction = Reduction::kSum) {
  const GpuFloats x(values);
  PARDEV_RETURN_IF_ERROR(me.AllReduce(x.data(), x.data(), x.spec, reduction));
  return x.Read();
}

inline void ExpectSumWorks(Communicator& me) {
  ASSERT_OK_AND_ASSIGN(const Floats sum, AllReduce(me, {me.rank() + 1.0F}));
  EXPECT_EQ(sum, Floats{me.size() * (me.size() + 1) / 2.0F});
}

}  // namespace pardev::test

#endif  // PARDEV_TESTS_NCCL_FIXTURE_H_
