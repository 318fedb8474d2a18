#include "gpu/event.h"

#include <cuda_runtime_api.h>

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {

absl::StatusOr<Event> Event::Create(int ordinal) {
  const DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  Event event;
  event.ordinal_ = ordinal;
  PARDEV_RETURN_IF_ERROR(
      Check(cudaEventCreateWithFlags(&event.event_, cudaEventDisableTiming),
            "creating a GPU event"));
  return event;
}

Event::Event(Event&& other) noexcept
    : event_(std::exchange(other.event_, nullptr)), ordinal_(other.ordinal_) {}

Event& Event::operator=(Event&& other) noexcept {
  std::swap(event_, other.event_);
  std::swap(ordinal_, other.ordinal_);
  return *this;
}

Event::~Event() {
  if (event_ == nullptr) return;
  const DeviceScope scope(ordinal_);
  if (scope.status().ok()) cudaEventDestroy(event_);
}

absl::Status Event::Record(Stream& stream) {
  const DeviceScope scope(stream.ordinal());
  PARDEV_RETURN_IF_ERROR(scope.status());
  stream.CountEntry();
  return Check(cudaEventRecord(event_, stream.get()), "recording a GPU event");
}

absl::StatusOr<bool> Event::IsDone() const {
  if (event_ == nullptr) return true;
  const DeviceScope scope(ordinal_);
  PARDEV_RETURN_IF_ERROR(scope.status());
  return CheckDone(cudaEventQuery(event_));
}

}  // namespace pardev::internal::cuda
