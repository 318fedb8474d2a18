#ifndef PARDEV_COLLECTIVES_NCCL_CLIQUE_H_
#define PARDEV_COLLECTIVES_NCCL_CLIQUE_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "collectives/cuda/stream_use.h"
#include "collectives/nccl/connection.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/launch_order.h"
#include "collectives/nccl/work_tracker.h"
#include "gpu/launch_counts.h"
#include "pardev/collectives/nccl_communicator.h"

namespace pardev::internal::nccl {

// A process's place in a communicator that others share.
struct Placement {
  NcclId id;
  int first_rank;
  int size;
};

// This process's ranks of one NCCL communicator, counted from 0. It serves one
// communicator set after another, until its tracker fails. Thread-safe.
class Clique {
 public:
  Clique(std::vector<int> gpus, std::vector<std::string> labels,
         const std::optional<Placement>& placement = std::nullopt)
      : gpus_(std::move(gpus)),
        placement_(placement),
        tracker_(std::make_shared<WorkTracker>(std::move(labels))),
        launch_order_(std::make_shared<LaunchOrder>(gpus_, tracker_)),
        connections_(gpus_.size()),
        uses_(gpus_.size()) {}

  ~Clique() {
    for (const std::unique_ptr<Connection>& connection : connections_) {
      if (connection != nullptr) connection->ShutDown();
    }
  }

  int gpu(int rank) const { return gpus_[rank]; }
  WorkTracker& tracker() const { return *tracker_; }
  Connection& connection(int rank) const { return *connections_[rank]; }
  LaunchOrder& launch_order() const { return *launch_order_; }

  // A rank may prepare its next call while a peer still reads its last, so
  // collectives alternate between two of these.
  StreamUse& collective_use(int rank, uint64_t call) {
    return uses_[rank][call % 2];
  }
  StreamUse& transfer_use(int rank) { return uses_[rank][2]; }

  const std::optional<Placement>& placement() const { return placement_; }

  // Set once a peer may have enqueued a transfer that this process has not.
  std::atomic<bool>& out_of_step() { return out_of_step_; }

  // Makes all ranks connect, whether or not their replicas have come.
  absl::Status Start(absl::Duration timeout);

  // A rank's work is enqueued between these two, under one ticket.
  absl::Status Open(int rank, const StreamUse& use,
                    const LaunchOrder::Ticket& ticket, const Deadline& deadline,
                    WorkTracker::Kind kind);
  absl::Status Close(int rank, const StreamUse& use,
                     const LaunchOrder::Ticket& ticket);

  // Enqueues both ends of a matched transfer. The lock gives the transfers one
  // order on all streams; otherwise a ring of them would deadlock on the GPUs.
  absl::Status Transfer(const Call& send, const Call& receive,
                        const Deadline& deadline);

  // Where each end enqueues its own part: `rank` has, and `peer` may be in any
  // process.
  void CountTransfer(int rank, int peer);

 private:
  absl::Status Connect(absl::Duration timeout);

  const std::vector<int> gpus_;
  const std::optional<Placement> placement_;
  const std::shared_ptr<WorkTracker> tracker_;
  const std::shared_ptr<LaunchOrder> launch_order_;
  std::vector<std::unique_ptr<Connection>> connections_;
  std::vector<std::array<StreamUse, 3>> uses_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> out_of_step_ = false;
  std::mutex mutex_;
  // By pair of ranks, lower first. Guarded by the mutex.
  std::map<std::pair<int, int>, std::shared_ptr<cuda::LaunchCounts>> transfers_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_CLIQUE_H_
