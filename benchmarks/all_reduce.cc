// float32 sums, out of place.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::benchmark {
namespace {

// Small integers, so that every sum is exact.
std::vector<float> Ramp(size_t bytes, int slope) {
  std::vector<float> values(bytes / sizeof(float));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(((i % 251) + 1) * slope);
  }
  return values;
}

std::vector<float> InputOf(int rank, size_t bytes) {
  return Ramp(bytes, rank + 1);
}

void CheckSum(const std::vector<float>& sum, int ranks, size_t bytes) {
  if (sum != Ramp(bytes, ranks * (ranks + 1) / 2)) {
    Fail(absl::StrCat("wrong sum of ", bytes, " bytes on ", ranks, " devices"));
  }
}

// On raw buffers and within one Run, as an MPI program would call it.
double TimeCommunicator(ParallelDevice& device, size_t bytes, int iterations) {
  double first_rank_micros = 0;
  Check(device.Run([&](Replica& replica) {
    Communicator& communicator = *Check(replica.communicator());
    const std::vector<float> input = InputOf(replica.rank(), bytes);
    std::vector<float> output(input.size());
    const TensorSpec spec = {DType::kFloat32,
                             {static_cast<int64_t>(input.size())}};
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

void BenchmarkScaling() {
  constexpr size_t kBytes = 8;
  for (int devices = 2; devices <= 64; devices *= 2) {
    const Cpus cpus(devices);
    Report(absl::StrCat("pardev_all_reduce_on_", devices).c_str(), kBytes,
           TimeCommunicator(*cpus.device, kBytes, 16384 / devices));
  }
}

}  // namespace pardev::benchmark
