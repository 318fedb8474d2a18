// The sizes, repeat counts and output format that pardev's benchmarks share
// with their C++ peers.

#ifndef PARDEV_BENCHMARKS_METHOD_H_
#define PARDEV_BENCHMARKS_METHOD_H_

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <vector>

namespace pardev::benchmark {

inline constexpr size_t kSizes[] = {8,       1 << 10,  64 << 10,
                                    1 << 20, 16 << 20, 128 << 20};
// For the other collectives, as the size of the larger buffer.
inline constexpr size_t kOtherSizes[] = {1 << 20, 16 << 20};
inline constexpr int kBatches = 7;

// The case with more ranks than cores. An MPI that polls needs few iterations.
inline constexpr int kCrowdedRanks = 8;
inline constexpr size_t kCrowdedBytes = 1 << 20;
inline constexpr int kCrowdedIterations = 4;

// The calls in one batch.
inline int IterationsFor(size_t bytes) {
  return static_cast<int>(
      std::clamp<size_t>((size_t{256} << 20) / bytes, 2, 20000));
}

using Clock = std::chrono::steady_clock;

inline double Micros(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

inline double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// The time of one `call` in the median batch. `prepare` precedes each batch,
// and is not timed.
template <typename Call, typename Prepare = void (*)()>
double MedianMicros(int iterations, Call call, Prepare prepare = [] {}) {
  std::vector<double> batches(kBatches);
  for (double& micros : batches) {
    prepare();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < iterations; ++i) call();
    micros = Micros(Clock::now() - start) / iterations;
  }
  return Median(batches);
}

// Prints "name bytes microseconds".
inline void Report(const char* name, size_t bytes, double micros) {
  std::printf("%s %zu %.3f\n", name, bytes, micros);
  std::fflush(stdout);
}

}  // namespace pardev::benchmark

#endif  // PARDEV_BENCHMARKS_METHOD_H_
