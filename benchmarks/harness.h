// What the benchmarks of pardev_bench have in common. Any error, a wrong result
// too, ends the program.

#ifndef PARDEV_BENCHMARKS_HARNESS_H_
#define PARDEV_BENCHMARKS_HARNESS_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::benchmark {

[[noreturn]] void Fail(absl::string_view why);

inline void Check(const absl::Status& status) {
  if (!status.ok()) Fail(status.ToString());
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// A parallel device of cpu:0, cpu:1 and so on.
struct Cpus {
  explicit Cpus(int count, ParallelDeviceOptions options = {});

  std::unique_ptr<Context> context;
  std::shared_ptr<ParallelDevice> device;
};

void BenchmarkAllReduce();
void BenchmarkTiny();
void BenchmarkTypes();
void BenchmarkCrowded();
void BenchmarkMemory();
void BenchmarkScaling();
void BenchmarkDispatch();
void BenchmarkCancel();

// These run under a launcher.
void BenchmarkProcessAllReduce();
void BenchmarkProcessOthers();

}  // namespace pardev::benchmark

#endif  // PARDEV_BENCHMARKS_HARNESS_H_
