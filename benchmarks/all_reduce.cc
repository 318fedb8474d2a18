// Sums of floats.

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/float16.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::benchmark {
namespace {

// Small integers, so that every sum is exact, on two devices in 16 bits too.
template <typename T = float>
std::vector<T> Ramp(size_t bytes, int slope) {
  std::vector<T> values(bytes / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    const auto value = static_cast<float>(((i % 83) + 1) * slope);
    if constexpr (std::is_same_v<T, float>) {
      values[i] = value;
    } else {
      values[i] = T::FromFloat(value);
    }
  }
  return values;
}

template <typename T = float>
std::vector<T> InputOf(int rank, size_t bytes) {
  return Ramp<T>(bytes, rank + 1);
}

template <typename T>
void CheckSum(const std::vector<T>& sum, int ranks, size_t bytes) {
  const std::vector<T> expected = Ramp<T>(bytes, ranks * (ranks + 1) / 2);
  if (!std::ranges::equal(std::as_bytes(std::span(sum)),
                          std::as_bytes(std::span(expected)))) {
    Fail(absl::StrCat("wrong sum of ", bytes, " bytes on ", ranks, " devices"));
  }
}

template <typename T>
TensorSpec SpecOf(const std::vector<T>& values) {
  return {DTypeOf<T>(), {static_cast<int64_t>(values.size())}};
}

// On raw buffers and within one Run, as an MPI program would call it.
template <typename T = float>
double TimeCommunicator(ParallelDevice& device, size_t bytes, int iterations) {
  double first_rank_micros = 0;
  Check(device.Run([&](Replica& replica) {
    Communicator& communicator = *Check(replica.communicator());
    const std::vector<T> input = InputOf<T>(replica.rank(), bytes);
    std::vector<T> output(input.size());
    const TensorSpec spec = SpecOf(input);
    const double micros = MedianMicros(
        iterations,
        [&] {
          Check(communicator.AllReduce(input.data(), output.data(), spec));
        },
        [&] { Check(communicator.Barrier()); });
    CheckSum(output, replica.size(), bytes);
    if (replica.rank() == 0) first_rank_micros = micros;
    return absl::OkStatus();
  }));
  return first_rank_micros;
}

double PeakResidentKibibytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss);
}

// How far a sum in place raises the process's peak, on a new device. `bytes`
// must be large enough for the buffers themselves to set a new peak.
double ExtraKibibytesPerDevice(size_t bytes) {
  const Cpus cpus(2);
  std::vector<float> buffers[] = {InputOf(0, bytes), InputOf(1, bytes)};
  const double before = PeakResidentKibibytes();
  Check(cpus.device->Run([&](Replica& replica) {
    std::vector<float>& buffer = buffers[replica.rank()];
    return Check(replica.communicator())
        ->AllReduce(buffer.data(), buffer.data(), SpecOf(buffer));
  }));
  const double extra = PeakResidentKibibytes() - before;
  for (const auto& sum : buffers) CheckSum(sum, 2, bytes);
  return extra / 2;
}

// Includes the launch, the join and the allocation of the result.
double TimeTensors(ParallelDevice& device, size_t bytes) {
  Tensors components;
  for (int rank = 0; rank < device.size(); ++rank) {
    components.push_back(Check(
        MakeTensor<float>(*device.components()[rank], InputOf(rank, bytes))));
  }
  const Tensor input = Check(device.Pack(components));
  const double micros = MedianMicros(IterationsFor(bytes),
                                     [&] { Check(device.AllReduce(input)); });
  for (const Tensor& sum :
       Check(device.Unpack(Check(device.AllReduce(input))))) {
    CheckSum(Check(ToVector<float>(sum)), device.size(), bytes);
  }
  return micros;
}

}  // namespace

void BenchmarkAllReduce() {
  const Cpus cpus(2);
  for (size_t bytes : kSizes) {
    Report("pardev_all_reduce", bytes,
           TimeCommunicator(*cpus.device, bytes, IterationsFor(bytes)));
  }
  for (size_t bytes : kSizes) {
    Report("pardev_tensor_all_reduce", bytes, TimeTensors(*cpus.device, bytes));
  }
}

void BenchmarkTiny() {
  const Cpus cpus(2);
  Report("pardev_all_reduce", 8, TimeCommunicator(*cpus.device, 8, 10000));
}

void BenchmarkTypes() {
  constexpr size_t kBytes = 16 << 20;
  // Or else only the first type's buffers would be aligned alike, and only then
  // can both outputs be written past the cache.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  const int iterations = IterationsFor(kBytes);
  const Cpus cpus(2);
  ParallelDevice& device = *cpus.device;
  Report("float32", kBytes, TimeCommunicator(device, kBytes, iterations));
  Report("bfloat16", kBytes,
         TimeCommunicator<BFloat16>(device, kBytes, iterations));
  Report("float16", kBytes,
         TimeCommunicator<Float16>(device, kBytes, iterations));
}

void BenchmarkCrowded() {
  const Cpus cpus(kCrowdedRanks);
  Report("pardev_all_reduce", kCrowdedBytes,
         TimeCommunicator(*cpus.device, kCrowdedBytes, kCrowdedIterations));
}

void BenchmarkMemory() {
  for (const size_t mebibytes : {1, 16, 256, 1024}) {
    Report("pardev_extra_kibibytes", mebibytes << 20,
           ExtraKibibytesPerDevice(mebibytes << 20));
  }
}

void BenchmarkScaling() {
  constexpr size_t kBytes = 8;
  for (int devices = 2; devices <= 64; devices *= 2) {
    const Cpus cpus(devices);
    Report(absl::StrCat("pardev_all_reduce_on_", devices).c_str(), kBytes,
           TimeCommunicator(*cpus.device, kBytes, 16384 / devices));
  }
}

}  // namespace pardev::benchmark
