// A collective's kernel waits for those of its peers. Until they are launched,
// a CUDA call that waits for that kernel, as allocating or loading code can,
// may hold a lock that the peers' threads need. Ranks do not meet again after a
// launch; a thread waits for its peers only before such a call.

#ifndef PARDEV_GPU_LAUNCH_COUNTS_H_
#define PARDEV_GPU_LAUNCH_COUNTS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "device_thread/notifier.h"

namespace pardev::internal::cuda {

// How many steps each of a process's ranks has launched. All take the same
// steps. Thread-safe, and always owned by a shared_ptr.
class LaunchCounts : public std::enable_shared_from_this<LaunchCounts> {
 public:
  // No wait for these ranks lasts longer than `patience`.
  explicit LaunchCounts(int ranks,
                        absl::Duration patience = absl::InfiniteDuration())
      : counts_(ranks), patience_(patience) {}

  // The calling thread has launched the next step of `rank`.
  void Add(int rank);

  // Ends all waits for these ranks, now and later.
  void Abandon() { abandoned_.store(true); }

  bool AllHaveLaunched(uint64_t steps) const;
  absl::Duration patience() const { return patience_; }

 private:
  struct alignas(kCacheAlignment) Count {
    std::atomic<uint64_t> steps = 0;
  };

  std::vector<Count> counts_;
  const absl::Duration patience_;
  std::atomic<bool> abandoned_ = false;
};

// Blocks until the peers have launched all that the calling thread has, or its
// timeout has passed.
void AwaitPeerLaunches();

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_LAUNCH_COUNTS_H_
