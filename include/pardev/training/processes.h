#ifndef PARDEV_TRAINING_PROCESSES_H_
#define PARDEV_TRAINING_PROCESSES_H_

#include "absl/status/status.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev {

// Spreads the outcome of work that each process of `device` did by itself, such
// as reading data, so that all go on or all stop. Returns `status` if that is
// an error, and otherwise any other process's. Every process calls it, and it
// blocks until they have.
absl::Status ShareStatus(ParallelDevice& device, const absl::Status& status);

}  // namespace pardev

#endif  // PARDEV_TRAINING_PROCESSES_H_
