#ifndef PARDEV_IO_PER_PROCESS_H_
#define PARDEV_IO_PER_PROCESS_H_

#include <atomic>
#include <memory>

#include "device_thread/fork_guard.h"

namespace pardev::internal {

// A T that a child of fork() gets anew, since the parent's may be locked for
// ever there, and its connections are not the child's. Thread-safe.
template <typename T>
class PerProcess {
 public:
  ~PerProcess() {
    Slot* const slot = slot_.load();
    if (!slot->guard.forked()) delete slot;
  }

  T& Get() {
    Slot* slot = slot_.load();
    if (!slot->guard.forked()) return slot->value;
    auto fresh = std::make_unique<Slot>();
    if (!slot_.compare_exchange_strong(slot, fresh.get())) return slot->value;
    Abandon(slot);
    return fresh.release()->value;
  }

 private:
  struct Slot {
    ForkGuard guard;
    T value;
  };

  std::atomic<Slot*> slot_ = new Slot();
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_PER_PROCESS_H_
