// Carries training on when a process has been replaced, with no checkpoint.
// docs/processes.md has a whole loop.

#ifndef PARDEV_TRAINING_SHARE_STATE_H_
#define PARDEV_TRAINING_SHARE_STATE_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/checkpoint.h"

namespace pardev {

// What a process keeps from one device to the next. It starts empty.
struct KeptState {
  // The program updates this inside the Run that takes a step, as soon as the
  // optimizer has returned OK: a Run can still fail after its step has applied.
  Progress progress;
  // ShareState fills these in, with the variables that training then updates.
  Tensors variables;
};

// Starts training where no process has a state to give, as by restoring a
// checkpoint, and returns its progress. If a state has been lost, the argument
// says how far that had come.
using StartTraining = absl::FunctionRef<absl::StatusOr<Progress>(
    const std::optional<Progress>& lost)>;

// Gives `state`, which is new on `device`, the values that the lowest rank with
// the highest step has kept. Then `kept` has that progress, and refers to
// `state`. Every process calls it, at the start and after each Rejoin, and it
// blocks until they have. After a failure `kept` is as it was.
//
// Calls `start` in every process instead if none has kept a state. It does so
// too if the optimizer is sharded, since a part died with its process; and on
// NCCL, whose aborted work may have spoilt the variables.
absl::Status ShareState(ParallelDevice& device, const TrainingState& state,
                        KeptState& kept, StartTraining start);

// The same, where training starts from the values that `state` has.
absl::Status ShareState(ParallelDevice& device, const TrainingState& state,
                        KeptState& kept);

}  // namespace pardev

#endif  // PARDEV_TRAINING_SHARE_STATE_H_
