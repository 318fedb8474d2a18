// Floating-point work with one right set of bits, whatever else the process
// does.

#ifndef PARDEV_TESTS_FAULT_MODEL_KERNELS_H_
#define PARDEV_TESTS_FAULT_MODEL_KERNELS_H_

#include "absl/status/status.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::fault_model {

// Works out those bits. Call it first, in a quiet process.
void PrepareKernels();

// Both end the process on a wrong bit. The first runs a MatMul, elementwise ops
// and a sum, and the second is a collective.
absl::Status CheckKernels(Replica& replica);
absl::Status CheckFloatSum(Replica& replica);

// Makes Highway use AVX2 at most, or else the best that it has.
void LimitToAvx2(bool limit);

}  // namespace pardev::fault_model

#endif  // PARDEV_TESTS_FAULT_MODEL_KERNELS_H_
