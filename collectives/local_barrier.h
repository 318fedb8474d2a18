#ifndef PARDEV_COLLECTIVES_LOCAL_BARRIER_H_
#define PARDEV_COLLECTIVES_LOCAL_BARRIER_H_

#include <atomic>
#include <cstdint>
#include <vector>

#include "device_thread/notifier.h"

namespace pardev::internal {

// Lets the ranks of one process wait for each other within a call that all have
// entered. Each numbers the steps alike, upwards. No wait can be cancelled.
class LocalBarrier {
 public:
  LocalBarrier(int size, bool may_spin)
      : arrivals_(size), may_spin_(may_spin) {}

  // Blocks until every rank has come to `step`.
  void ArriveAndWait(int rank, uint64_t step);

  // For a step at which the others wait for rank 0 alone, and learn whether it
  // has succeeded. There is no step after a failure.
  void ReleaseFollowers(uint64_t step, bool succeeded);
  bool AwaitLeader(uint64_t step);

 private:
  struct alignas(kCacheAlignment) Arrival {
    std::atomic<uint64_t> step = 0;
  };

  std::vector<Arrival> arrivals_;
  std::atomic<uint64_t> failed_step_ = 0;
  Notifier changed_;
  bool may_spin_;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_LOCAL_BARRIER_H_
