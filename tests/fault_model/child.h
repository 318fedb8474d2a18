// Faults that need a process of their own.

#ifndef PARDEV_TESTS_FAULT_MODEL_CHILD_H_
#define PARDEV_TESTS_FAULT_MODEL_CHILD_H_

#include <cstdint>

namespace pardev::fault_model {

// Starts this program anew with `--child seed` and with OpenMP's variables set.
// False unless it ends as RunChild should.
bool ChildEndsCleanly(uint64_t seed);

// Computes under a limit on the address space, and exits with work in flight.
[[noreturn]] void RunChild(uint64_t seed);

}  // namespace pardev::fault_model

#endif  // PARDEV_TESTS_FAULT_MODEL_CHILD_H_
