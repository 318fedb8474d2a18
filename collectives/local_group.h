#ifndef PARDEV_COLLECTIVES_LOCAL_GROUP_H_
#define PARDEV_COLLECTIVES_LOCAL_GROUP_H_

#include <cstdint>
#include <memory>
#include <mutex>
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
#include "pardev/collectives/communicator.h"

namespace pardev::internal {

// What the ranks of one process share, whichever back end moves their data.
// Thread-safe, and always owned by a shared_ptr.
class LocalGroup : public std::enable_shared_from_this<LocalGroup> {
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

  LocalGroup(const LocalGroup&) = delete;
  LocalGroup& operator=(const LocalGroup&) = delete;
  ~LocalGroup();

  // For a new group that was split from `parent`. From then on, all groups that
  // are related so are aborted together.
  void RelateTo(LocalGroup& parent);
  bool has_relatives() const;

  int size() const { return rank_table_.size(); }
  int first_rank() const { return rank_table_.first_rank(); }
  int global_size() const { return global_size_; }
  RemotePeers* others() const { return others_.get(); }  // Or null.
  RankTable& rank_table() { return rank_table_; }
  Rendezvous& rendezvous() { return rendezvous_; }
  Mailboxes& mailboxes() { return mailboxes_; }
  Notifier& arrivals() { return arrivals_; }
  LocalBarrier& barrier() { return barrier_; }

  // Only the first rank writes these two, while the others wait. In a job, the
  // details of each of its ranks in the last call that had any; for a gather,
  // they are the first row, the rows and the total.
  std::vector<int64_t>& shared_details() { return shared_details_; }
  // What the last split has made for each rank, until that rank takes it.
  std::vector<std::unique_ptr<Communicator>>& split_results() {
    return split_results_;
  }

  // For a watchdog. These two count the related groups too.
  uint64_t CallsEntered() const;
  bool WaitsForOtherProcesses() const;

  // False if other processes, which a wait cannot see, need the CPUs.
  bool may_spin() const { return may_spin_; }

  // Fails every call that some rank has not entered yet, and returns the cause:
  // the first one, except that CANCELLED gives way to any other.
  absl::Status Abort(const absl::Status& cause);
  // The same without telling the other processes.
  absl::Status AbortLocally(const absl::Status& cause);
  // Before the group closes: tells the other processes of an abort that came
  // from a related group, or they would blame this one for leaving.
  void PassOnAbort();
  bool aborted() const { return cause_.failed(); }

  // OK, or why no more calls can be made.
  absl::Status status() const {
    return aborted() || fork_guard_.forked() ? Cause() : absl::OkStatus();
  }

  // RankTable::Leave, which also wakes whoever waits for `rank`.
  void Leave(int rank, uint64_t round);

 private:
  struct Relatives {
    std::mutex mutex;
    std::vector<LocalGroup*> groups;
  };

  absl::Status Cause() const;
  absl::Status AbortAlone(const absl::Status& cause);
  void TellOtherProcesses(const absl::Status& cause);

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
  bool closed_ = false;  // The rendezvous has been.
  std::vector<int64_t> shared_details_;
  std::vector<std::unique_ptr<Communicator>> split_results_;
  std::shared_ptr<Relatives> relatives_ =
      std::make_shared<Relatives>();  // This one too.
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_LOCAL_GROUP_H_
