#include "device_thread/first_error.h"

#include <mutex>
#include <utility>

#include "absl/status/status.h"

namespace pardev::internal {

absl::Status FirstError::Record(const absl::Status& status) {
  if (status.ok()) return this->status();
  const std::scoped_lock lock(mutex_);
  if (!dismissed_ && Outranks(status, error_)) error_ = status;
  failed_.store(true);
  return error_;
}

absl::Status FirstError::Load() const {
  const std::scoped_lock lock(mutex_);
  return error_;
}

absl::Status FirstError::Take() {
  const std::scoped_lock lock(mutex_);
  failed_.store(false);
  return std::exchange(error_, absl::OkStatus());
}

void FirstError::Dismiss() {
  const std::scoped_lock lock(mutex_);
  dismissed_ = true;
  error_ = absl::OkStatus();
}

}  // namespace pardev::internal
