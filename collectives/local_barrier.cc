#include "collectives/local_barrier.h"

#include <cstdint>

#include "absl/time/time.h"

namespace pardev::internal {

void LocalBarrier::ArriveAndWait(int rank, uint64_t step) {
  arrivals_[rank].step.store(step);
  const auto size = static_cast<int>(arrivals_.size());
  int next = 0;
  const auto all_arrived = [&] {
    while (next < size && (next == rank || arrivals_[next].step.load() >= step))
      ++next;
    return next == size;
  };
  if (all_arrived()) {
    changed_.NotifyAll();  // The last rank to arrive gets here.
  } else {
    changed_.Wait(all_arrived, absl::InfiniteDuration(), may_spin_);
  }
}

void LocalBarrier::ReleaseFollowers(uint64_t step, bool succeeded) {
  if (arrivals_.size() == 1) return;
  if (!succeeded) failed_step_.store(step);
  arrivals_[0].step.store(step);
  changed_.NotifyAll();
}

bool LocalBarrier::AwaitLeader(uint64_t step) {
  changed_.Wait([&] { return arrivals_[0].step.load() >= step; },
                absl::InfiniteDuration(), may_spin_);
  return failed_step_.load() != step;
}

}  // namespace pardev::internal
