#ifndef PARDEV_COLLECTIVES_RANK_TABLE_H_
#define PARDEV_COLLECTIVES_RANK_TABLE_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "collectives/call.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

// "rank 1 (CPU:1)", or "rank 1" if `name` is empty.
std::string RankLabel(int rank, const std::string& name);

// Who is in a group, and where each rank was last seen. Thread-safe, except
// that only a rank itself calls Enter and BeginRound.
class RankTable {
 public:
  // Errors add `first_rank` to each rank.
  explicit RankTable(std::vector<std::string> names, int first_rank = 0);

  int size() const { return static_cast<int>(names_.size()); }
  int first_rank() const { return first_rank_; }
  const std::string& name(int rank) const { return names_[rank]; }
  std::string Label(int rank) const {
    return RankLabel(first_rank_ + rank, names_[rank]);
  }

  // The name of a rank in a group that is split from this one.
  std::string NameInSubgroup(int rank) const;

  // The labels of the first few ranks that `selected` accepts.
  std::string Labels(absl::FunctionRef<bool(int rank)> selected) const;

  void Enter(int rank, CallKind kind) {
    std::atomic<uint64_t>& last_call = members_[rank].last_call;
    const uint64_t calls = (last_call.load(std::memory_order_relaxed) >> 8) + 1;
    last_call.store(calls << 8 | static_cast<uint8_t>(kind),
                    std::memory_order_relaxed);
  }

  // How many calls all ranks together have entered.
  uint64_t CallsEntered() const;

  // "rank 0 last entered barrier (its call 3), rank 1 has entered no call", of
  // `round` alone. Of many ranks it has those with the fewest calls.
  std::string LastCalls(uint64_t round) const;

  // A group serves one round of work after another, such as one execution after
  // another. A rank that leaves a round makes no more calls in it.
  void BeginRound(int rank, uint64_t round) {
    Member& member = members_[rank];
    member.calls_before.store(
        member.last_call.load(std::memory_order_relaxed) >> 8,
        std::memory_order_relaxed);
    member.round.store(round, std::memory_order_release);
  }
  void Leave(int rank, uint64_t round) { members_[rank].left.store(round); }
  bool HasLeft(int rank, uint64_t round) const {
    return members_[rank].left.load() >= round;
  }

  // Whether a rank has started calls that go on beside its own thread. Until
  // then, it does nothing else while it waits in a call. Only it sets this.
  void SetAsynchronous(int rank, bool value) {
    members_[rank].asynchronous.store(value);
  }
  bool IsAsynchronous(int rank) const {
    return members_[rank].asynchronous.load();
  }

 private:
  struct Member {
    // How many calls it has entered << 8 | the last one's kind.
    alignas(kCacheAlignment) std::atomic<uint64_t> last_call = 0;
    std::atomic<uint64_t> round = 1;
    std::atomic<uint64_t> calls_before = 0;  // That round.
    alignas(kCacheAlignment) std::atomic<uint64_t> left = 0;
    std::atomic<bool> asynchronous = false;
  };

  std::vector<std::string> names_;
  std::vector<Member> members_;
  int first_rank_;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_RANK_TABLE_H_
