// A transport between threads that stand for processes.

#ifndef PARDEV_TESTS_DISTRIBUTED_THREAD_NETWORK_H_
#define PARDEV_TESTS_DISTRIBUTED_THREAD_NETWORK_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "device_thread/stopwatch.h"
#include "pardev/collectives/process_group.h"

namespace pardev::internal::distributed {

// Connects `size` processes once, and can delay, drop and kill. Its back end
// has an all-reduce, an all-gather, a broadcast and transfers. Subgroups use
// shared memory. Thread-safe.
class ThreadNetwork final : public Connector {
 public:
  // Each message takes a random time up to `max_delay`.
  explicit ThreadNetwork(int size,
                         absl::Duration max_delay = absl::ZeroDuration(),
                         uint64_t seed = 0);

  // This must outlive the result's joining.
  ProcessGroup GroupOf(int process) {
    return MakeGroup({std::shared_ptr<void>(), this}, process, size_);
  }

  // Before it joins.
  void SetVersion(int process, uint32_t version) {
    versions_[process] = version;
  }

  // Before any joins. An error from `check` ends the wait for the others.
  void set_liveness_check(std::function<absl::Status()> check) {
    liveness_check_ = std::move(check);
  }

  // While a process is cut off, all that it sends or is sent is lost.
  void SetCutOff(int process, bool cut_off);

  // Lets `process` send that many more messages. Then the others see it dead,
  // and its own transport fails.
  void KillAfter(int process, int messages);
  bool IsDead(int process);

  absl::StatusOr<std::shared_ptr<Coordinator>> Connect(
      const ProcessGroup& processes, const JoinRequest& request,
      absl::Duration timeout) override;

 private:
  class ThreadTransport;
  class ThreadBackend;
  class ThreadMover;

  // A message, or else the sender's end.
  struct Packet {
    Clock::time_point due;
    MessagePtr message;
    PeerState state;
  };

  // Data is posted under its channel, sender, receiver and number.
  using DataKey = std::tuple<int, int, int, uint64_t>;
  using Bytes = std::vector<std::byte>;

  void Send(int from, int to, MessagePtr message, PeerState state);
  std::optional<Packet> Receive(int from, int to);
  void Post(int from, int to, const DataKey& key, Bytes bytes);
  // False if it has not come.
  bool Take(const DataKey& key, std::byte* to);
  // Polled. Fills in the parts that have come, and is true once all have.
  bool Gather(int process, int channel, uint64_t number, std::byte* bytes,
              absl::Span<const int> parts, std::vector<bool>& done);

  // These need the mutex.
  bool IsLost(int from, int to) const;
  void Enqueue(int from, int to, MessagePtr message, PeerState state);
  void Kill(int process);

  const int size_;
  const absl::Duration max_delay_;
  std::vector<uint32_t> versions_;
  std::function<absl::Status()> liveness_check_;
  std::vector<std::mutex> transport_mutexes_;

  std::mutex mutex_;  // Guards the rest.
  std::mt19937_64 random_;
  std::vector<std::deque<Packet>> links_;  // By sender, then receiver.
  std::multimap<DataKey, Bytes> data_;     // Oldest first under one key.
  std::vector<bool> cut_off_;
  std::vector<int> messages_left_;  // 0 once dead.
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_TESTS_DISTRIBUTED_THREAD_NETWORK_H_
