// MPI_Allreduce: a float32 sum, out of place.

#include <mpi.h>

#include <cstddef>
#include <vector>

#include "benchmarks/method.h"

int main(int argc, char** argv) {
  namespace benchmark = pardev::benchmark;
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (size_t bytes : benchmark::kSizes) {
    const int count = static_cast<int>(bytes / sizeof(float));
    const std::vector<float> input(count, 1);
    std::vector<float> output(count);
    const double micros = benchmark::MedianMicros(
        benchmark::IterationsFor(bytes),
        [&] {
          MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM,
                        MPI_COMM_WORLD);
        },
        [] { MPI_Barrier(MPI_COMM_WORLD); });
    if (rank == 0) benchmark::Report("mpi_all_reduce", bytes, micros);
  }
  MPI_Finalize();
}
