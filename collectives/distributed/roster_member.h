// One process's side of the roster: its rank, and its way from one generation
// to the next.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_ROSTER_MEMBER_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_ROSTER_MEMBER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/roster.h"
#include "device_thread/fork_guard.h"

namespace pardev::internal::distributed {

// Thread-safe. All that changes is in the roster, so copies stay alike, even in
// two modules that each have their own copy of the library.
class RosterMember {
 public:
  // This process's, which is never destroyed. Null unless its launcher replaces
  // processes, and in a subprocess. A spare blocks until it has a rank.
  static absl::StatusOr<const RosterMember*> OfThisProcess();

  // Whether that call would wait for a rank.
  static bool IsSpare();

  // Takes the place of `incarnation` in `roster`, which must outlive the
  // result. Only a spare blocks.
  static absl::StatusOr<RosterMember> Enter(Roster& roster,
                                            uint32_t incarnation,
                                            bool is_spare);

  Roster& roster() const { return *roster_; }
  int rank() const { return rank_; }
  // The one that this process has joined.
  uint32_t generation() const { return entry().joined.load(); }

  // An error once the processes of `generation` can no longer all meet.
  absl::Status Check(uint32_t generation) const;

  // Implements pardev::Rejoin.
  absl::Status Rejoin(const absl::Status& error, absl::Duration timeout) const;

 private:
  RosterMember(Roster& roster, int rank, uint32_t incarnation)
      : roster_(&roster), rank_(rank), incarnation_(incarnation) {}

  Roster::Entry& entry() const { return roster_->entries[rank_]; }
  absl::Status CheckNotReplaced() const;
  void Request(std::atomic<uint32_t>& word, uint32_t generation) const;

  Roster* roster_;
  int rank_;
  uint32_t incarnation_;
};

// For the end of an error about a process that is missing: says that this one
// can rejoin, or is empty.
absl::string_view RejoinHint();

// Connects the generation that a member has joined. Thread-safe.
class GenerationConnector final : public Connector {
 public:
  // Gives a generation's connector, whose waits for a process that has yet to
  // come must end with an error from the member's Check. Does not block.
  using Factory =
      absl::AnyInvocable<std::shared_ptr<Connector>(uint32_t generation)>;

  GenerationConnector(const RosterMember& member, Factory factory)
      : member_(member), factory_(std::move(factory)) {}

  absl::StatusOr<std::shared_ptr<Coordinator>> Connect(
      const ProcessGroup& processes, const JoinRequest& request,
      absl::Duration timeout) override;

 private:
  const ForkGuard fork_guard_;
  const RosterMember member_;
  std::mutex mutex_;  // Guards the rest.
  Factory factory_;
  uint32_t generation_ = 0;
  std::shared_ptr<Connector> connector_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_ROSTER_MEMBER_H_
