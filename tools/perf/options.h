// pardev_perf's command line, which is that of nccl-tests.

#ifndef PARDEV_TOOLS_PERF_OPTIONS_H_
#define PARDEV_TOOLS_PERF_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tools/perf/collective.h"

namespace pardev::perf {

// These two are in the order of their flags' numbers.
enum class Average : uint8_t { kFirstRank, kMean, kMin, kMax };
enum class Blocking : uint8_t {
  kAtEnd,
  kWaitAndBarrier,
  kWait,
  kUntimedBarrier,
};

struct Options {
  std::string program;  // Such as "all_reduce_perf".
  std::vector<std::string> arguments;
  Collective collective = Collective::kAllReduce;

  std::vector<std::string> devices;  // Empty: `threads` times `gpus` of them.
  int threads = 1;
  int gpus = 1;
  ParallelDeviceOptions device_options;
  bool alone = false;

  size_t min_bytes = size_t{32} << 20;
  size_t max_bytes = size_t{32} << 20;
  size_t step_bytes = size_t{1} << 20;
  size_t step_factor = 1;
  std::vector<DType> dtypes;
  std::vector<Reduction> reductions;
  std::optional<int> root = 0;  // Unset for each in turn.

  int iterations = 20;
  int warmups = 1;
  int aggregated = 1;
  int checks = 1;
  int cycles = 1;
  Average average = Average::kMean;
  Blocking blocking = Blocking::kAtEnd;
  std::string json_file;
  int json_version = 1;  // Or 3.
  // In GB/s. The run fails if its average bus bandwidth is under 90% of this.
  std::optional<double> expected_bandwidth;
};

// Reads nccl-tests' variables too. Returns no options once it has printed the
// help.
absl::StatusOr<std::optional<Options>> ParseOptions(int argc,
                                                    const char* const* argv);

// The names that nccl-tests uses.
std::string TypeName(DType dtype);
std::string OpName(const Case& of);

}  // namespace pardev::perf

#endif  // PARDEV_TOOLS_PERF_OPTIONS_H_
