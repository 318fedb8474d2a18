#ifndef PARDEV_COLLECTIVES_MPI_JOB_H_
#define PARDEV_COLLECTIVES_MPI_JOB_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/group.h"
#include "collectives/mpi/ballot.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/matcher.h"
#include "collectives/mpi/roll_call.h"
#include "collectives/mpi/session.h"
#include "collectives/mpi/wire.h"

namespace pardev::internal::mpi {

// One process's side of the failure rules across processes, for every back end.
// Thread-safe.
//
// Work comes in rounds, such as executions, which all processes number alike.
// Each call of a round is put to a vote, and so is its end. Messages carry
// their round, so whatever a failed one leaves behind never meets the next.
//
// A failure spreads as a notice that names the first call which will not
// happen. A process that learns of it casts no more votes in that round, and
// lowers the number to its own next call. So a process that has voted learns
// either that all have, or that one never will, and all come to the same
// verdict. Only a process that does not answer makes the others leave without
// one.
class Job {
 public:
  Job(Session& session, std::shared_ptr<Wire> wire,
      absl::Span<const ProcessRecord> processes,
      absl::Span<const RankRecord> ranks);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Processes that wait for this one, now or later, fail. Does not block.
  ~Job();

  const Census& census() const { return census_; }
  const Library& library() const { return session_.library(); }

  // Starts `round`, after all earlier ones have ended in this process.
  void Begin(uint64_t round, absl::string_view name, absl::Duration timeout);

  // Whether this is the first round, or the one before it failed.
  bool follows_a_failure() const { return follows_a_failure_; }

  // Makes `group`, which has had `calls` collectives, the round's local ranks.
  // If either fails, so does the other.
  void Serve(const std::shared_ptr<Group>& group, uint64_t calls);
  void OnAbort(const Group& group, const absl::Status& cause);

  // Fails `round`, which need not have begun, in every process. Does not block.
  void Fail(uint64_t round, const absl::Status& cause);

  // Handles the messages that have arrived, as every wait here does.
  void Poll();

  // OK, or why `round` has failed.
  absl::Status StatusOf(uint64_t round);

  // Whether a thread is in a wait here, which has a deadline of its own, and
  // how many of those have ended.
  bool is_waiting() const { return waiters_.load() != 0; }
  uint64_t waits() const { return waits_.load(); }

  // Those from here to Conclude are for one thread at a time. Those that return
  // a status block, and an error from them has failed the round.

  // Waits until every process has made `call`. `enclose` may write up to
  // kEnclosureBytes for the others, and returns how many.
  absl::Status Agree(const Signature& call,
                     absl::FunctionRef<size_t(std::byte*)> enclose);
  const std::byte* EnclosureOf(int process) const {
    return ballot_.EnclosureOf(process);
  }

  // Waits until every process has come to the step called `name`.
  absl::Status Meet(absl::string_view name);

  // After either: a number, the same in every process, which has grown if one
  // of them has left a call without knowing whether the others entered it.
  int calls_given_up() const { return channels_wanted_; }

  // After either: has `start` begin that many requests on a communicator, and
  // waits for them. `start` returns MPI's result. After an error, MPI may use
  // the requests' memory for ever.
  static constexpr int kMaxRequests = 18;
  absl::Status Perform(int requests,
                       absl::FunctionRef<int(Handle, Handle*)> start);

  // Does `work`, a part of a call that the other processes may have entered. If
  // it throws, they may send what this one never receives, and even succeed. So
  // later calls get a new communicator. Call it without the session's lock.
  template <typename Work>
  absl::Status InStep(Work work) {
    absl::Cleanup on_exception = [this] {
      const Lock lock = session_.Acquire();
      WantNewChannel();
    };
    absl::Status status = work();
    std::move(on_exception).Cancel();
    return status;
  }

  // Waits until the ranks of every process have returned, and ends the round.
  absl::Status Conclude();

  // Runs a transfer of the local `rank`; either call may be null. `advance` is
  // polled under the session's lock, with a communicator for the data.
  enum class Step : uint8_t { kWaiting, kMoved, kDone };
  using Advance =
      absl::FunctionRef<absl::StatusOr<Step>(const Halves&, Handle)>;
  absl::Status Transfer(int rank, const Call* send, const Call* receive,
                        Advance advance);

 private:
  using Lock = Session::Lock;

  static constexpr uint64_t kNoLimit = std::numeric_limits<uint64_t>::max();

  struct Failure {
    absl::Status cause;
    uint64_t limit = kNoLimit;  // The first call that will not happen.
    bool in_doubt = false;      // Whether some process may be out of reach.
  };

  // A communicator for data, perhaps still being made.
  struct Channel {
    Handle communicator = 0;
    Handle request = 0;
    bool ready = false;
  };

  // All below need the lock.
  const Failure* CurrentFailure() const;
  absl::Status Record(uint64_t round, const absl::Status& cause,
                      uint64_t limit = kNoLimit, bool in_doubt = false);
  void WantNewChannel();
  absl::Status GiveUp(const absl::Status& cause);

  bool HandleMessage();
  void Answer(const Message::Header& question);
  void ReviewOffers();
  absl::Status CheckNoDesertion();
  absl::Status CatchUp();

  absl::Status Await(Lock& lock, absl::FunctionRef<bool()> done,
                     absl::FunctionRef<absl::Status(absl::Duration)> check);
  absl::Status AwaitCall(Lock& lock, absl::FunctionRef<bool()> done);
  absl::Status AwaitRequests(Lock& lock, absl::Span<Handle> requests);
  absl::Status TimeoutError() const;
  absl::Status Vote(Lock& lock, absl::string_view name, const Signature* call,
                    absl::FunctionRef<size_t(std::byte*)> enclose);
  absl::Status RenewChannel(Lock& lock);
  absl::Status AwaitTransfer(Lock& lock, int rank,
                             absl::FunctionRef<bool()> moved);

  Session& session_;
  const std::shared_ptr<Wire> wire_;
  const Census census_;
  std::atomic<int> waiters_ = 0;
  std::atomic<uint64_t> waits_ = 0;

  // The session's lock guards the rest.
  Ballot ballot_;
  Matcher matcher_;
  std::optional<RollCall> roll_call_;
  std::map<uint64_t, Failure> failures_;  // By round, from the current one on.
  timespec caught_up_ = {};

  // Of the current round.
  uint64_t round_ = 0;
  std::string name_;
  absl::Duration timeout_;
  uint64_t votes_ = 0;  // Cast so far.
  bool concluded_ = false;
  bool follows_a_failure_ = true;
  std::weak_ptr<Group> group_;
  uint64_t calls_before_ = 0;  // The group's count of calls, less votes_.

  // MPI cannot cancel a collective, so a channel on which one was given up is
  // replaced. Votes carry how many channels a process wants there to have been.
  std::unique_ptr<Channel> channel_;
  int channels_made_ = 0;
  int channels_wanted_ = 1;
  bool has_failed_ = false;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_JOB_H_
