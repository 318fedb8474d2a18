#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_ROOT_CONNECTOR_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_ROOT_CONNECTOR_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/join.h"
#include "device_thread/fork_guard.h"

namespace pardev::internal::distributed {

// Keeps one connection between the processes, the root, from which it branches
// each new transport. Every Connect is a round of the root, so they pair up by
// order, and a process that is late, dead or gone is named as in any call.
// Thread-safe.
class RootConnector final : public Connector {
 public:
  struct Options {
    // Blocks for about its argument at most. Is called again after a failure.
    absl::AnyInvocable<absl::StatusOr<std::shared_ptr<Coordinator>>(
        absl::Duration)>
        connect_root;
    // If set, gives the same processes for a request that forces MPI.
    absl::StatusOr<ProcessGroup> (*with_mpi)() = nullptr;
    std::string warning;  // For every membership, unless empty.
  };

  explicit RootConnector(Options options) : options_(std::move(options)) {}

  // Connects the root now, unless it has been, rather than in the first
  // Connect.
  absl::Status ConnectRoot(absl::Duration timeout);

  absl::StatusOr<std::shared_ptr<Coordinator>> Connect(
      const ProcessGroup& processes, const JoinRequest& request,
      absl::Duration timeout) override;

  // Unset until the root has been connected. Does not block.
  std::optional<int> index_on_host() const {
    const int index = index_on_host_.load();
    return index < 0 ? std::nullopt : std::optional(index);
  }

 private:
  absl::Status EnsureRoot(absl::Duration timeout);
  absl::StatusOr<std::shared_ptr<Coordinator>> Branch(
      const JoinRequest& request, absl::Duration timeout);

  const ForkGuard fork_guard_;
  std::atomic<int> index_on_host_ = -1;
  std::mutex mutex_;  // Guards the rest.
  Options options_;
  std::shared_ptr<Coordinator> root_;
  uint64_t rounds_ = 0;
  std::vector<absl::Status> missed_;  // Why each round before the root failed.
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_ROOT_CONNECTOR_H_
