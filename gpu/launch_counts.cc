#include "gpu/launch_counts.h"

#include <algorithm>
#include <cstdint>
#include <memory>

#include "device_thread/poller.h"
#include "gpu/per_thread.h"
#include "gpu/waiting.h"

namespace pardev::internal::cuda {
namespace {

// A thread's last launch, until its peers are known to have made theirs.
struct LastLaunch {
  std::shared_ptr<const LaunchCounts> counts;
  uint64_t steps = 0;
};

}  // namespace

void LaunchCounts::Add(int rank) {
  if (counts_.size() == 1) return;
  const uint64_t steps = ++counts_[rank].steps;
  auto& last = PerThread<LastLaunch>();
  if (last.counts.get() != this) {
    AwaitPeerLaunches();
    last.counts = shared_from_this();
  }
  last.steps = steps;
}

bool LaunchCounts::AllHaveLaunched(uint64_t steps) const {
  return abandoned_.load() || std::ranges::all_of(counts_, [&](const Count& c) {
           return c.steps.load() >= steps;
         });
}

void AwaitPeerLaunches() {
  auto& last = PerThread<LastLaunch>();
  if (last.counts == nullptr) return;
  Poller poller;
  while (!last.counts->AllHaveLaunched(last.steps) &&
         poller.Pause(ThreadTimeout())) {
  }
  last.counts = nullptr;
}

}  // namespace pardev::internal::cuda
