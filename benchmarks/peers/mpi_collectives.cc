// MPI's collectives on float32: a sum, or with the argument "others", the rest.
// All but the broadcast are out of place.

#include <mpi.h>

#include <cstddef>
#include <string_view>
#include <vector>

#include "benchmarks/method.h"

namespace {

namespace benchmark = pardev::benchmark;

template <typename Call>
void Time(const char* name, size_t bytes, int iterations, Call call) {
  const int count = static_cast<int>(bytes / sizeof(float));
  const std::vector<float> input(count, 1);
  std::vector<float> output(count);
  const double micros = benchmark::MedianMicros(
      iterations, [&] { call(input.data(), output.data(), count); },
      [] { MPI_Barrier(MPI_COMM_WORLD); });
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) benchmark::Report(name, bytes, micros);
}

void TimeSum(size_t bytes, int iterations) {
  Time("all_reduce", bytes, iterations, [](const float* in, float* out, int n) {
    MPI_Allreduce(in, out, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
}

void TimeOthers(size_t bytes, int ranks) {
  const int calls = benchmark::IterationsFor(bytes);
  Time("all_gather", bytes, calls, [=](const float* in, float* out, int n) {
    MPI_Allgather(in, n / ranks, MPI_FLOAT, out, n / ranks, MPI_FLOAT,
                  MPI_COMM_WORLD);
  });
  Time("reduce_scatter", bytes, calls, [=](const float* in, float* out, int n) {
    MPI_Reduce_scatter_block(in, out, n / ranks, MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
  });
  Time("broadcast", bytes, calls, [](const float*, float* out, int n) {
    MPI_Bcast(out, n, MPI_FLOAT, 0, MPI_COMM_WORLD);
  });
  Time("all_to_all", bytes, calls, [=](const float* in, float* out, int n) {
    MPI_Alltoall(in, n / ranks, MPI_FLOAT, out, n / ranks, MPI_FLOAT,
                 MPI_COMM_WORLD);
  });
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (argc > 1 && std::string_view(argv[1]) == "others") {
    for (size_t bytes : benchmark::kOtherSizes) TimeOthers(bytes, ranks);
  } else if (ranks == benchmark::kCrowdedRanks) {
    TimeSum(benchmark::kCrowdedBytes, benchmark::kCrowdedIterations);
  } else {
    for (size_t bytes : benchmark::kSizes) {
      TimeSum(bytes, benchmark::IterationsFor(bytes));
    }
  }
  MPI_Finalize();
}
