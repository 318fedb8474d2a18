#ifndef PARDEV_COLLECTIVES_LOCAL_GROUP_H_
#define PARDEV_COLLECTIVES_LOCAL_GROUP_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/local_barrier.h"
#include "collectives/mailboxes.h"
#include "collectives/rank_table.h"
#include "collectives/remote_peers.h"
#include "collectives/rendezvous.h"
#include "device_thread/first_error.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

// What the ranks of one process share, whichever back end moves their data.
// Thread-safe.
class LocalGroup {
 public:
  // One name, which may be empty, per rank.
  explicit LocalGroup(std::vector<std::string> names);

  struct Place {
    int first_rank;
    int global_size;
    bool may_spin;
  };

  // This process's ranks of a job, which spans processes. Here they count from
  // 0, as in any group; calls and errors use their ranks in the job.
  LocalGroup(std::vector<std::string> names, const Place& place,
             std::unique_ptr<RemotePeers> others);

  int size() const { return rank_table_.size(); }
  int first_rank() const { return rank_table_.first_rank(); }
  int global_size() const { return global_size_; }
  RemotePeers* others() const { return others_.get(); }  // Or null.
  RankTable& rank_table() { return rank_table_; }
  Rendezvous& rendezvous() { return rendezvous_; }
  Mailboxes& mailboxes() { return mailboxes_; }
  Notifier& arrivals() { return arrivals_; }
  LocalBarrier& barrier() { return barrier_; }

  // In a job, where each of its ranks' rows go in the last all-gather. Only the
  // first rank writes it, while the others wait.
  std::vector<Shard>& gathered_rows() { return gathered_rows_; }

  // Whether the ranks, if all run, have a CPU each.
  bool may_spin() const { return may_spin_; }

  // Fails every call that some rank has not entered yet, and returns the cause:
  // the first one, except that CANCELLED gives way to any other.
  absl::Status Abort(const absl::Status& cause);
  // The same without telling the other processes.
  absl::Status AbortLocally(const absl::Status& cause);
  bool aborted() const { return cause_.failed(); }

  // OK, or why no more calls can be made.
  absl::Status status() const {
    return aborted() || fork_guard_.forked() ? Cause() : absl::OkStatus();
  }

  // RankTable::Leave, which also wakes whoever waits for `rank`.
  void Leave(int rank, uint64_t round);

 private:
  absl::Status Cause() const;

  ForkGuard fork_guard_;
  RankTable rank_table_;
  Rendezvous rendezvous_;
  Mailboxes mailboxes_;
  Notifier arrivals_;
  bool may_spin_;
  LocalBarrier barrier_{size(), may_spin_};
  int global_size_;
  std::unique_ptr<RemotePeers> others_;
  FirstError cause_;
  std::atomic<bool> closed_ = false;  // The rendezvous has been.
  std::vector<Shard> gathered_rows_;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_LOCAL_GROUP_H_
