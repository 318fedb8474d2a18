#ifndef PARDEV_TESTS_DISTRIBUTED_FIXTURE_H_
#define PARDEV_TESTS_DISTRIBUTED_FIXTURE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "tests/distributed/thread_network.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::distributed {

// Calls `body` for each of `count` processes, all at once, and waits for them.
inline void InThreads(int count, const std::function<void(int process)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int process = 0; process < count; ++process)
    threads.emplace_back(body, process);
}

inline absl::StatusOr<std::shared_ptr<ParallelDevice>> JoinWith(
    ThreadNetwork& network, int process, int replicas,
    ParallelDeviceOptions options = {}) {
  options.processes = network.GroupOf(process);
  const auto cpu = Context::Create().value()->FindDevice("cpu:0").value();
  return ParallelDevice::Create(std::vector(replicas, cpu), options);
}

// One device per process. The odd processes have two replicas, the even ones
// one.
class Cluster {
 public:
  explicit Cluster(int size, absl::Duration max_delay = absl::ZeroDuration(),
                   uint64_t seed = 0)
      : network_(size, max_delay, seed), devices_(size) {
    InThreads(size, [&](int process) {
      devices_[process] = JoinWith(network_, process, 1 + (process % 2),
                                   {.timeout = absl::Seconds(60)})
                              .value();
    });
  }

  int size() const { return static_cast<int>(devices_.size()); }
  ThreadNetwork& network() { return network_; }
  std::shared_ptr<ParallelDevice>& device(int process) {
    return devices_[process];
  }

  // Each process's result; OK for one that has no device any more.
  std::vector<absl::Status> Run(ParallelDevice::Closure closure,
                                const CallOptions& options = {}) {
    std::vector<absl::Status> results(size());
    InThreads(size(), [&](int process) {
      if (devices_[process] != nullptr)
        results[process] = devices_[process]->Run(closure, options);
    });
    return results;
  }

 private:
  ThreadNetwork network_;
  std::vector<std::shared_ptr<ParallelDevice>> devices_;
};

// The next three fail the test if they succeed with a wrong value.

// Sums `count` copies of rank + `salt`.
inline absl::Status Sum(Replica& replica, int64_t salt = 0, int64_t count = 1) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  const int64_t size = replica.size();
  std::vector<int64_t> values(count, replica.rank() + salt);
  PARDEV_RETURN_IF_ERROR(
      peers->AllReduce(values.data(), values.data(), {DType::kInt64, {count}}));
  EXPECT_EQ(values,
            std::vector(count, (size * (size - 1) / 2) + (size * salt)));
  return absl::OkStatus();
}

// Gathers r rows from rank r.
inline absl::Status GatherUnevenly(Replica& replica, int64_t salt) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  const std::vector<int64_t> own(replica.rank(), replica.rank() + salt);
  const TensorSpec spec = {DType::kInt64, {replica.rank()}};
  std::vector<int64_t> expected;
  for (int rank = 0; rank < replica.size(); ++rank)
    expected.insert(expected.end(), rank, rank + salt);
  std::vector<int64_t> all(expected.size());
  PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> rows,
                          peers->AllGatherRows(spec));
  PARDEV_RETURN_IF_ERROR(peers->AllGather(own.data(), all.data(), spec, rows));
  EXPECT_EQ(all, expected);
  return absl::OkStatus();
}

inline absl::Status PassRound(Replica& replica, int64_t salt) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  const int from = (replica.rank() + replica.size() - 1) % replica.size();
  const int64_t own = replica.rank() + salt;
  int64_t theirs = -1;
  const TensorSpec spec = {DType::kInt64};
  PARDEV_RETURN_IF_ERROR(peers->SendReceive(
      &own, spec, (replica.rank() + 1) % replica.size(), &theirs, spec, from));
  EXPECT_EQ(theirs, from + salt);
  return absl::OkStatus();
}

inline void ExpectWorks(Cluster& cluster) {
  for (const absl::Status& result : cluster.Run([](Replica& replica) {
         PARDEV_RETURN_IF_ERROR(Sum(replica, 1000));
         PARDEV_RETURN_IF_ERROR(GatherUnevenly(replica, 2000));
         return PassRound(replica, 3000);
       })) {
    EXPECT_OK(result);
  }
}

// Blocks until the replica is asked to stop.
inline absl::Status AwaitStop(Replica& replica) {
  while (!replica.stop_token().stop_requested())
    absl::SleepFor(absl::Milliseconds(1));
  return absl::CancelledError("stopped");
}

}  // namespace pardev::internal::distributed

#endif  // PARDEV_TESTS_DISTRIBUTED_FIXTURE_H_
