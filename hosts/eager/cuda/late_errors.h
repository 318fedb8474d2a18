#ifndef PARDEV_HOSTS_EAGER_CUDA_LATE_ERRORS_H_
#define PARDEV_HOSTS_EAGER_CUDA_LATE_ERRORS_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/eager/cuda/fault_record.h"

namespace pardev::internal::gpu {

// The bad values that kernels have found on the GPUs of one context.
// Thread-safe, and never blocks.
class LateErrors {
 public:
  // `ordinal` is any GPU that works.
  static absl::StatusOr<std::shared_ptr<LateErrors>> Create(int ordinal);

  explicit LateErrors(absl::Span<FaultRecord> records) : records_(records) {}

  // For kernels. It stays valid after this object has gone.
  FaultRecord* record(int ordinal) const { return &records_[ordinal]; }

  // The error of any GPU, since copies and collectives spread its results.
  absl::Status Check() const;

  // Returns one GPU's error, and forgets it.
  absl::Status Take(int ordinal);

 private:
  absl::Status Describe(int ordinal) const;

  const absl::Span<FaultRecord> records_;
};

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_LATE_ERRORS_H_
