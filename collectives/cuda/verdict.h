#ifndef PARDEV_COLLECTIVES_CUDA_VERDICT_H_
#define PARDEV_COLLECTIVES_CUDA_VERDICT_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "absl/status/status.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

// Lets ranks that have met learn of each other's errors. Thread-safe.
class Verdict {
 public:
  Verdict(int size, bool may_spin) : size_(size), may_spin_(may_spin) {}

  // Keeps `status` for good if it is the first error.
  void Report(const absl::Status& status);

  // Blocks until every rank has called it. It cannot be cancelled.
  void AwaitAll();

  // The first error reported.
  absl::Status status() const;

 private:
  const uint64_t size_;
  const bool may_spin_;
  std::atomic<uint64_t> arrivals_ = 0;
  Notifier all_arrived_;
  std::atomic<bool> failed_ = false;
  mutable std::mutex mutex_;
  absl::Status error_;  // Guarded by mutex_.
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_CUDA_VERDICT_H_
