// One replica's part in a collective, for both Replica and ParallelDevice.

#ifndef PARDEV_PYTHON_SRC_CORE_COLLECTIVE_H_
#define PARDEV_PYTHON_SRC_CORE_COLLECTIVE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::python {

struct Collective {
  enum class Kind : uint8_t {
    kAllReduce,
    kReduce,
    kBroadcast,
    kAllGather,
    kReduceScatter,
    kAllToAll,
    kAllToAllUneven,
    kGather,
    kScatter,
    kSendReceive,
    kReceive,
    // The result is the input, and no peer takes part.
    kKeep,
  };

  Kind kind;
  Reduction reduction = Reduction::kSum;
  int root = 0;
  int to = 0;
  int source = 0;
  // Only for kReceive, which has no input.
  TensorSpec received = {};
  // Only for kAllToAllUneven.
  Shape send_rows = {};
};

// A collective together with its arrays: one, or a list.
struct Batch {
  Collective call;
  bool is_list = false;  // Only for kAllReduce and kBroadcast.
  Tensors inputs;
  // Each of these is empty, or has an entry per input.
  std::vector<internal::dlpack::ForeignArray> outs;
  std::vector<std::string> names;
};

// INVALID_ARGUMENT unless `out` has that dtype and shape.
absl::Status CheckFits(const internal::dlpack::ForeignArray& out,
                       const TensorSpec& result);

// INVALID_ARGUMENT unless a replica on `device` can write to `out`.
absl::Status CheckWritable(const internal::dlpack::ForeignArray& out,
                           const Device& device);

// Returns a result that shares no host memory with `input`, a tensor of the
// replica's device; or writes it to `out`, if that is not null, and returns
// null. `out` must have passed CheckWritable. Blocks. The caller must fail the
// execution after an error.
absl::StatusOr<Tensor> Perform(Replica& replica, const Collective& call,
                               const Tensor& input,
                               const internal::dlpack::ForeignArray* out);

// The same for each input. With `outs`, returns no tensors.
absl::StatusOr<Tensors> Perform(Replica& replica, const Batch& batch);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_COLLECTIVE_H_
