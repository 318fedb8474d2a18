#include "gpu/launch_counts.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "device_thread/poller.h"
#include "gpu/per_thread.h"
#include "gpu/waiting.h"

namespace pardev::internal::cuda {
namespace {

// A thread's last launch among some ranks, until its peers are known to have
// made theirs.
struct LastLaunch {
  std::shared_ptr<const LaunchCounts> counts;
  uint64_t steps = 0;
};

}  // namespace

void LaunchCounts::Add(int rank) {
  if (counts_.size() == 1) return;
  const uint64_t steps = ++counts_[rank].steps;
  auto& launches = PerThread<std::vector<LastLaunch>>();
  for (LastLaunch& last : launches) {
    if (last.counts.get() != this) continue;
    last.steps = steps;
    return;
  }
  std::erase_if(launches, [](const LastLaunch& last) {
    return last.counts->AllHaveLaunched(last.steps);
  });
  launches.push_back({shared_from_this(), steps});
}

bool LaunchCounts::AllHaveLaunched(uint64_t steps) const {
  return abandoned_.load() || std::ranges::all_of(counts_, [&](const Count& c) {
           return c.steps.load() >= steps;
         });
}

void AwaitPeerLaunches() {
  auto& launches = PerThread<std::vector<LastLaunch>>();
  for (const LastLaunch& last : launches) {
    Poller poller;
    while (!last.counts->AllHaveLaunched(last.steps) &&
           poller.Pause(std::min(ThreadTimeout(), last.counts->patience()))) {
    }
  }
  launches.clear();
}

}  // namespace pardev::internal::cuda
