#ifndef PARDEV_COLLECTIVES_MAILBOXES_H_
#define PARDEV_COLLECTIVES_MAILBOXES_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/rank_table.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

// Matches sends with receives. A rank has at most one of each at a time. Until
// they match, either may be withdrawn; after that the receiver copies, and the
// sender must keep its buffer until Complete. Nothing here waits. Thread-safe.
class Mailboxes {
 public:
  enum class State : uint8_t { kIdle, kPosted, kMatched };

  explicit Mailboxes(const RankTable& rank_table)
      : rank_table_(rank_table), boxes_(rank_table.size()) {}

  // Posts either call or both; they must outlive the transfer. INVALID_ARGUMENT
  // if one disagrees with its counterpart or closes a cycle of waiting ranks.
  // Even then the calls are posted, and one of them may have matched.
  absl::Status Post(int rank, const Call* send, const Call* receive);

  // `kind` is kSend or kReceive.
  State StateOf(int rank, CallKind kind) const {
    return boxes_[rank].requests[Index(kind)].state.load();
  }

  // False if the call has matched, and so must go on.
  bool Withdraw(int rank, CallKind kind);

  // The send of `sender`, for the rank whose receive has matched it.
  const Call& SendOf(int sender) const {
    return *boxes_[sender].requests[Index(CallKind::kSend)].call;
  }

  // Ends a matched transfer.
  void Complete(int sender, int receiver);

  // Where `rank` waits for a change.
  Notifier& NotifierOf(int rank) { return boxes_[rank].changed; }

  // Wakes ranks with an unmatched call, whose peer may now never come.
  void NotifyUnmatched() {
    if (unmatched_.load() == 0) return;
    for (Box& box : boxes_) box.changed.NotifyAll();
  }

 private:
  struct Request {
    std::atomic<State> state = State::kIdle;
    const Call* call = nullptr;
  };

  struct alignas(kCacheAlignment) Box {
    Request requests[2];
    Notifier changed;
  };

  static int Index(CallKind kind) { return kind == CallKind::kSend ? 0 : 1; }

  absl::Status TryMatch(int sender, int receiver);
  absl::Status CheckNoCycle(int rank) const;

  const RankTable& rank_table_;
  std::vector<Box> boxes_;
  std::atomic<int> unmatched_ = 0;
  std::mutex mutex_;  // Guards every change to or from kPosted.
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_MAILBOXES_H_
