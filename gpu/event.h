// Two ways to mark a point in a stream's work.

#ifndef PARDEV_GPU_EVENT_H_
#define PARDEV_GPU_EVENT_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pardev::internal::cuda {

class Stream;

// CUDA's own. Move-only. Every use is a call to CUDA, which blocks while
// another thread holds its lock.
class Event {
 public:
  static absl::StatusOr<Event> Create(int ordinal);

  Event() = default;
  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;
  ~Event();

  // `stream` must be on this event's GPU. Replaces the earlier record.
  absl::Status Record(Stream& stream);

  // Whether the work before the last record has ended. True if there is none.
  absl::StatusOr<bool> IsDone() const;

  cudaEvent_t get() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
  int ordinal_ = 0;
};

// A sequence number that a stream writes to pinned memory when it gets there.
// A plain value, which stays valid for ever.
struct Signal {
  // Takes no lock and makes no call to CUDA. Stays false after a fault.
  bool IsReached() const {
    return counter == nullptr ||
           counter->load(std::memory_order_acquire) >= number;
  }

  const std::atomic<uint64_t>* counter = nullptr;
  uint64_t number = 0;
};

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_EVENT_H_
