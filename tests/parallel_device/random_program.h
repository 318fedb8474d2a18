#ifndef PARDEV_TESTS_PARALLEL_DEVICE_RANDOM_PROGRAM_H_
#define PARDEV_TESTS_PARALLEL_DEVICE_RANDOM_PROGRAM_H_

#include <cstdint>

#include "absl/status/status.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::testing {

// A closure of splits, blocking and started sums, and started transfers, with
// at most one fault. It needs two replicas or more. A wrong value fails the
// test.
class RandomProgram {
 public:
  explicit RandomProgram(uint64_t seed) : seed_(seed) {}

  absl::Status operator()(Replica& replica) const;

  // How the execution must end.
  absl::StatusCode outcome() const;

 private:
  uint64_t seed_;
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_PARALLEL_DEVICE_RANDOM_PROGRAM_H_
