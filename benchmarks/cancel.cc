// The time from a cancellation on another thread until the last replica that
// was asleep in a collective has left it.

#include <algorithm>
#include <chrono>
#include <latch>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::benchmark {
namespace {

constexpr int kTrials = 101;
// Far longer than a waiting replica spins.
constexpr std::chrono::milliseconds kTimeToFallAsleep(10);

double TimeOneCancel(ParallelDevice& device) {
  const int blocked = device.size() - 1;
  std::latch started(device.size());
  std::latch released(blocked);
  std::vector<Clock::time_point> left(blocked);
  Execution execution = device.StartRun([&](Replica& replica) {
    started.count_down();
    // The last replica stays away from the collective until the rest have left.
    if (replica.rank() == blocked) {
      released.wait();
      return absl::OkStatus();
    }
    absl::Status status = replica.Barrier();
    left[replica.rank()] = Clock::now();
    released.count_down();
    return status;
  });
  started.wait();
  std::this_thread::sleep_for(kTimeToFallAsleep);
  const Clock::time_point cancelled = Clock::now();
  execution.Cancel();
  const absl::Status status = execution.Join().status();
  if (!absl::IsCancelled(status)) {
    Fail(absl::StrCat("expected CANCELLED, but got ", status.ToString()));
  }
  return Micros(*std::max_element(left.begin(), left.end()) - cancelled);
}

}  // namespace

void BenchmarkCancel() {
  for (int devices : {2, 8}) {
    const Cpus cpus(devices);
    std::vector<double> trials(kTrials);
    for (double& micros : trials) micros = TimeOneCancel(*cpus.device);
    Report(absl::StrCat("pardev_cancel_on_", devices).c_str(), 0,
           Median(trials));
  }
}

}  // namespace pardev::benchmark
