// Times pardev's all-reduce over MPI beside MPI_Allreduce, with one device per
// process: float32 sums, out of place, in alternating batches.
//
//   mpirun -n 2 pardev_mpi_bench [LARGEST_BYTES]

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "benchmarks/method.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::benchmark {
namespace {

constexpr size_t kLarge = 1 << 20;
constexpr int kRounds = 15;
constexpr double kBatchMicros = 15000;

// The slowest process's time for one call.
double TimeBatch(int calls, absl::FunctionRef<void()> call) {
  MPI_Barrier(MPI_COMM_WORLD);
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < calls; ++i) call();
  double micros = Micros(Clock::now() - start) / calls;
  MPI_Allreduce(MPI_IN_PLACE, &micros, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return micros;
}

int CallsPerBatch(absl::FunctionRef<void()> call) {
  TimeBatch(1, call);
  return std::clamp(static_cast<int>(kBatchMicros / TimeBatch(3, call)), 1,
                    20000);
}

absl::Status Compare(Communicator& peers, size_t bytes) {
  const int count = static_cast<int>(bytes / sizeof(float));
  const TensorSpec spec = {DType::kFloat32, {count}};
  const std::vector<float> input(count, static_cast<float>(peers.rank() + 1));
  std::vector<float> theirs(count);
  std::vector<float> ours(count);
  absl::Status status;
  const auto raw = [&](int elements) {
    MPI_Allreduce(input.data(), theirs.data(), elements, MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  const auto mpi = [&] { raw(count); };
  const auto tiny = [&] { raw(2); };
  const auto pardev = [&] {
    status.Update(peers.AllReduce(input.data(), ours.data(), spec));
  };
  const int calls = CallsPerBatch(mpi);
  TimeBatch(2, pardev);
  PARDEV_RETURN_IF_ERROR(status);
  if (ours != theirs) return absl::InternalError("the two sums differ");

  std::vector<double> mpi_times;
  std::vector<double> pardev_times;
  std::vector<double> ratios;
  std::vector<double> extras;  // In all-reduces of 8 bytes.
  for (int round = 0; round < kRounds; ++round) {
    const double small = TimeBatch(200, tiny);
    mpi_times.push_back(TimeBatch(calls, mpi));
    pardev_times.push_back(TimeBatch(calls, pardev));
    ratios.push_back(pardev_times.back() / mpi_times.back());
    extras.push_back((pardev_times.back() - mpi_times.back()) / small);
  }
  if (peers.rank() == 0) {
    std::printf("%zu %.3f %.3f %.2f ", bytes, Median(mpi_times),
                Median(pardev_times), Median(ratios));
    if (bytes < kLarge) {
      std::printf("%.2f\n", Median(extras));
    } else {
      std::printf("-\n");
    }
    std::fflush(stdout);
  }
  return status;
}

// What it costs that every execution ends with a vote.
absl::Status TimeExecution(const ProcessGroup& world) {
  PARDEV_ASSIGN_OR_RETURN(const auto context, Context::Create());
  PARDEV_ASSIGN_OR_RETURN(const auto cpu, context->FindDevice("cpu:0"));
  PARDEV_ASSIGN_OR_RETURN(
      const auto device,
      ParallelDevice::Create(
          {cpu}, {.backend = BackendKind::kMpi, .processes = world}));
  absl::Status status;
  const auto run = [&] {
    status.Update(device->Run([](Replica&) { return absl::OkStatus(); }));
  };
  const int calls = CallsPerBatch(run);
  std::vector<double> times(kRounds);
  for (double& micros : times) micros = TimeBatch(calls, run);
  if (world.index() == 0) {
    std::printf("# an empty execution takes %.3f us\n", Median(times));
  }
  return status;
}

absl::Status Run(size_t largest) {
  PARDEV_ASSIGN_OR_RETURN(const ProcessGroup world, ProcessGroup::World());
  PARDEV_ASSIGN_OR_RETURN(const auto ends, CreateMpiCommunicators(world));
  if (world.index() == 0) {
    std::printf("# processes %d\n", world.size());
    std::printf("# bytes mpi_us pardev_us ratio extra_small_collectives\n");
  }
  for (const size_t bytes :
       {8, 128, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20,
        4 << 20, 16 << 20, 128 << 20}) {
    if (bytes <= largest) PARDEV_RETURN_IF_ERROR(Compare(*ends[0], bytes));
  }
  return TimeExecution(world);
}

}  // namespace
}  // namespace pardev::benchmark

int main(int argc, char** argv) {
  size_t largest = SIZE_MAX;
  if (argc > 2 || (argc == 2 && !absl::SimpleAtoi(argv[1], &largest))) {
    std::fprintf(stderr, "Usage: mpirun -n 2 %s [LARGEST_BYTES]\n", argv[0]);
    return 2;
  }
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  const absl::Status status = pardev::benchmark::Run(largest);
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.ToString().c_str());
    return 1;
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
  return 0;
}
