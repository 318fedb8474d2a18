// MPI_Allreduce: a float32 sum, out of place.

#include <mpi.h>

#include <cstddef>
#include <vector>

#include "benchmarks/method.h"

namespace {

namespace benchmark = pardev::benchmark;

void Time(size_t bytes, int iterations) {
  const int count = static_cast<int>(bytes / sizeof(float));
  const std::vector<float> input(count, 1);
  std::vector<float> output(count);
  const double micros = benchmark::MedianMicros(
      iterations,
      [&] {
        MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
      },
      [] { MPI_Barrier(MPI_COMM_WORLD); });
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) benchmark::Report("mpi_all_reduce", bytes, micros);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks == benchmark::kCrowdedRanks) {
    Time(benchmark::kCrowdedBytes, benchmark::kCrowdedIterations);
  } else {
    for (size_t bytes : benchmark::kSizes) {
      Time(bytes, benchmark::IterationsFor(bytes));
    }
  }
  MPI_Finalize();
}
