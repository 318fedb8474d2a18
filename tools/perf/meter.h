#ifndef PARDEV_TOOLS_PERF_METER_H_
#define PARDEV_TOOLS_PERF_METER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/perf/collective.h"
#include "tools/perf/options.h"

namespace pardev::perf {

// Times are in microseconds, and over all ranks as Options::average says.
struct Timing {
  double time = 0;
  std::optional<int64_t> wrong;  // Unset if unchecked.
};

struct Row {
  int64_t wrong() const {
    return out_of_place.wrong.value_or(0) + in_place.wrong.value_or(0);
  }

  Call call;
  Timing out_of_place;
  Timing in_place;
  // Of single out-of-place calls, each waited for.
  double median = 0;
  double percentile_99 = 0;
  // For all ranks at once to copy call.bytes() between their own buffers.
  double copy_time = 0;
  std::string algorithm;
};

// One rank's buffers, and the measurements that all ranks make together. Every
// call blocks. It keeps references to its arguments.
class Meter {
 public:
  // `memory` is the device whose memory `communicator` works on.
  Meter(const Options& options, Replica& replica, Communicator& communicator,
        Device& memory)
      : options_(options),
        replica_(replica),
        communicator_(communicator),
        memory_(memory) {}

  // Makes buffers for the largest size of a series, and warms them up.
  absl::Status Prepare(const Case& largest);

  // Returns the same row on every rank, apart from `call` and `algorithm`.
  absl::StatusOr<Row> Measure(const Case& of);

 private:
  // Memory that nothing else refers to, and which may therefore be written.
  struct Buffer {
    Tensor tensor;
    std::byte* data = nullptr;
  };
  // Enqueues one call on the data at this offset of the buffers.
  using Action = absl::FunctionRef<absl::Status(size_t offset)>;

  absl::StatusOr<Buffer> Upload(DType dtype,
                                const std::vector<std::byte>& bytes);
  absl::Status Run(const Call& call, bool in_place, const std::byte* input,
                   std::byte* output);
  absl::Status Copy(size_t offset, size_t bytes);
  absl::Status Wait();
  absl::Status Barrier();
  size_t NextOffset(size_t bytes);

  absl::StatusOr<Timing> TimeAndCheck(const Call& call, bool in_place);
  absl::StatusOr<double> Time(size_t bytes, Blocking blocking, Action action);
  absl::Status MeasureLatency(Row& row);
  absl::StatusOr<int64_t> Check(const Call& call, bool in_place, uint64_t seed);
  absl::StatusOr<std::vector<double>> Gather(double value);
  absl::StatusOr<double> OverRanks(double value);

  const Options& options_;
  Replica& replica_;
  Communicator& communicator_;
  Device& memory_;
  Buffer input_;
  Buffer output_;
  size_t capacity_ = 0;
  size_t offset_ = 0;
};

}  // namespace pardev::perf

#endif  // PARDEV_TOOLS_PERF_METER_H_
