#ifndef PARDEV_COLLECTIVES_MAILBOXES_H_
#define PARDEV_COLLECTIVES_MAILBOXES_H_

#include <atomic>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/pending_transfer.h"
#include "collectives/rank_table.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

// Matches sends with receives among threads. Until they match, either may be
// withdrawn. After that a blocking receiver moves the data, and calls Complete.
// For any other receive, the rank that made the match has done both by the time
// Post returns. Nothing here waits. Thread-safe.
class Mailboxes {
 public:
  explicit Mailboxes(const RankTable& rank_table)
      : rank_table_(rank_table), boxes_(rank_table.size()) {}

  // Posts the transfers of one rank. INVALID_ARGUMENT if one disagrees with its
  // counterpart or closes a cycle of waiting ranks. Even then they may have
  // been posted, or have matched.
  absl::Status Post(Transfers transfers);

  // False if `transfer` has matched, and so must go on.
  bool Withdraw(PendingTransfer& transfer);

  // Ends a matched receive, and its send.
  void Complete(PendingTransfer& receive);

  // Where `rank` waits for a change.
  Notifier& NotifierOf(int rank) { return boxes_[rank].changed; }

  // Wakes ranks with an unmatched call, whose peer may now never come.
  void NotifyUnmatched() {
    if (unmatched_.load() == 0) return;
    for (Box& box : boxes_) box.changed.NotifyAll();
  }

 private:
  struct alignas(kCacheAlignment) Box {
    // Unmatched, and oldest first.
    std::vector<PendingTransfer*> sends;  // To this rank.
    std::vector<PendingTransfer*> receives;
    // Those of its own unmatched transfers that hold it up: a receive, a send.
    const PendingTransfer* blocked_in[2] = {};
    Notifier changed;
  };

  // All need the mutex.
  std::vector<PendingTransfer*>& ListOf(const PendingTransfer& transfer);
  void Add(PendingTransfer& transfer);
  void Remove(PendingTransfer& transfer, PendingTransfer::State state);
  // Returns a matched receive whose data the caller must move, or else null.
  absl::StatusOr<PendingTransfer*> TryMatch(PendingTransfer& transfer);
  absl::Status CheckNoCycle(int rank) const;

  const RankTable& rank_table_;
  std::vector<Box> boxes_;
  std::atomic<int> unmatched_ = 0;
  std::mutex mutex_;  // Guards the lists, and every change to or from kPosted.
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_MAILBOXES_H_
