#ifndef PARDEV_DEVICE_THREAD_FIRST_ERROR_H_
#define PARDEV_DEVICE_THREAD_FIRST_ERROR_H_

#include <atomic>
#include <mutex>

#include "absl/status/status.h"

namespace pardev::internal {

// Whether `error` should replace `recorded` as the reported cause: the first
// error stays, except that CANCELLED gives way to any other.
inline bool Outranks(const absl::Status& error, const absl::Status& recorded) {
  if (error.ok()) return false;
  return recorded.ok() ||
         (absl::IsCancelled(recorded) && !absl::IsCancelled(error));
}

// Keeps the error that outranks all others. Thread-safe.
class FirstError {
 public:
  // Returns the error kept so far, which may be `status`.
  absl::Status Record(const absl::Status& status);

  // Whether it has been given an error. One sequentially consistent load.
  bool failed() const { return failed_.load(); }

  absl::Status status() const { return failed() ? Load() : absl::OkStatus(); }

  // Returns the error, and starts afresh.
  absl::Status Take();

  // Makes status() OK for good. failed() still tells of errors, earlier or
  // later.
  void Dismiss();

 private:
  absl::Status Load() const;

  std::atomic<bool> failed_ = false;
  bool dismissed_ = false;  // Guarded by mutex_, as is error_.
  mutable std::mutex mutex_;
  absl::Status error_;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_FIRST_ERROR_H_
