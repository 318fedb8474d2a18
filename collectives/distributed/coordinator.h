#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_COORDINATOR_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_COORDINATOR_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/distributed/agreement.h"
#include "collectives/distributed/matcher.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/straggler_probe.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_group.h"
#include "collectives/pending_transfer.h"
#include "device_thread/fork_guard.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {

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
// decision. Only a process that does not answer makes the others leave without
// one.
class Coordinator {
 public:
  Coordinator(std::shared_ptr<Transport> transport, Membership membership);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  // Processes that wait for this one, now or later, fail. Does not block.
  ~Coordinator();

  Transport& transport() const { return *transport_; }
  const Membership& membership() const { return membership_; }

  // Starts `round`, after all earlier ones have ended in this process.
  void Begin(uint64_t round, absl::string_view name, absl::Duration timeout);

  // Of the current round's waits.
  absl::Duration timeout() const;
  void set_timeout(absl::Duration timeout);

  // A process that has yet to attach looks alive to the transport. An error
  // from `check`, which is called under the lock, counts as a death.
  void set_liveness_check(std::function<absl::Status()> check);

  // Whether this is the first round, or the one before it failed.
  bool follows_a_failure() const { return follows_a_failure_; }

  // Makes `group`, which has had `calls` collectives, the round's local ranks.
  // If either fails, so does the other.
  void Bind(const std::shared_ptr<LocalGroup>& group, uint64_t calls);
  void OnAbort(const LocalGroup& group, const absl::Status& cause);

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

  // For a wait for `process`, which has closed or died. Needs the lock.
  absl::Status AbsenceError(int process) const;

  // Those from here to Commit are for one thread at a time. Those that return
  // a status block, and an error from them has failed the round.

  // Waits until every process has made `call`. `write_payload` may write up to
  // kInlinePayloadBytes for the others, and returns how many.
  absl::Status Agree(const Signature& call,
                     absl::FunctionRef<size_t(std::byte*)> write_payload);
  const std::byte* InlinePayloadOf(int process) const {
    return agreement_.InlinePayloadOf(process);
  }

  // Waits until every process has come to the step called `name`.
  absl::Status Barrier(absl::string_view name);

  // Data on its way cannot be called back, so a channel on which a call was
  // given up is replaced. After either call above, this is the number of the
  // channel to use: the same in every process, and larger if one has given a
  // call up.
  int generation() const { return generation_; }

  // After either: calls `move` under the lock. It starts to move data on the
  // current channel, and may wait for that with `await`, which polls `done`. An
  // error gives the call up, and the transport may use its memory for ever.
  // Without `may_give_up`, a wait fails only once a peer has given up or died.
  using AwaitData =
      absl::FunctionRef<absl::Status(absl::FunctionRef<bool()> done)>;
  absl::Status MoveData(absl::FunctionRef<absl::Status(AwaitData await)> move,
                        bool may_give_up = true);

  // After either, for a call that waits in many short steps: gives it up if
  // `status` is an error or the round has failed. Does not block.
  absl::Status GiveUpOnFailure(const absl::Status& status);

  // After either: every process's `own`, a plain record.
  template <typename Record>
  absl::StatusOr<std::vector<Record>> FromAll(const Record& own) {
    std::vector<Record> all(membership_.processes(), own);
    PARDEV_RETURN_IF_ERROR(transport_->AllGather(
        *this, BytesOf(all), std::vector<int>(all.size(), sizeof(Record))));
    return all;
  }

  // Does `work`, a part of a call that the other processes may have entered. If
  // it throws, they may send what this one never receives, and even succeed. So
  // later calls get a new channel. Call it without the lock.
  template <typename Work>
  auto RenewChannelOnException(Work work) -> decltype(work()) {
    absl::Cleanup on_exception = [this] {
      const Lock lock = transport_->Acquire();
      WantNewChannel();
    };
    auto result = work();
    std::move(on_exception).Cancel();
    return result;
  }

  // Waits until the ranks of every process have returned, and ends the round.
  absl::Status Commit();

  // Offers transfers to their peers. Does not block. Finish must follow,
  // whatever it returns.
  absl::Status Post(Transfers transfers);
  // Blocks for at most `duration`. True if `transfer` is done, or the round has
  // failed.
  bool WaitFor(const PendingTransfer& transfer, absl::Duration duration);
  // Blocks until they are done. An error has failed the round, and withdrawn
  // them.
  absl::Status Finish(Transfers transfers);
  // Moves the data of transfers whenever no other thread waits here. Blocks
  // until none is left, the round has failed, or `stop` asks.
  void DriveTransfers(const std::stop_token& stop);

 private:
  using Lock = Transport::Lock;

  // How long a wait in a failed round goes on for a decision, or for data.
  static constexpr absl::Duration kGrace = absl::Milliseconds(500);

  // So many polls of a wait need no pause, nor a look at the clock.
  static constexpr int kFirstPolls = 48;
  static constexpr uint64_t kNoLimit = std::numeric_limits<uint64_t>::max();

  struct Failure {
    absl::Status cause;
    uint64_t limit = kNoLimit;    // The first call that will not happen.
    bool peer_suspected = false;  // Whether some process may be out of reach.
  };

  // All below need the lock.
  const Failure* CurrentFailure() const;
  absl::Status Record(uint64_t round, const absl::Status& cause,
                      uint64_t limit = kNoLimit, bool peer_suspected = false);
  void WantNewChannel();
  absl::Status GiveUp(const absl::Status& cause);

  bool HandleMessage();
  void Answer(const Message::Header& question);
  bool ReviewTransfers();
  void NoticeLocalAbort();
  absl::Status CheckNoPeerExited();
  absl::Status CheckOpen();
  absl::Status CheckNoDeath(uint64_t round, uint64_t number) const;
  absl::Status CatchUp();

  absl::Status Await(Lock& lock, bool may_spin, absl::FunctionRef<bool()> done,
                     absl::FunctionRef<absl::Status(absl::Duration)> check);
  absl::Status AwaitWithDeadline(
      Lock& lock, absl::FunctionRef<bool()> done,
      absl::FunctionRef<absl::Status(absl::Duration)> check);
  absl::Status AwaitCall(Lock& lock, absl::FunctionRef<bool()> done,
                         bool may_give_up = true);
  absl::Status TimeoutError() const;
  absl::Status Vote(Lock& lock, absl::string_view name, const Signature* call,
                    absl::FunctionRef<size_t(std::byte*)> write_payload);
  absl::Status CheckPeerOf(const PendingTransfer& transfer);
  absl::Status CheckTransfers(Transfers transfers, absl::Duration elapsed,
                              std::optional<absl::Duration>& failed_at,
                              std::optional<absl::Duration>& asked_at);

  const ForkGuard fork_guard_;
  std::shared_ptr<Transport> transport_;
  const Membership membership_;
  // How often a vote looks for the others alone, before it reads all messages.
  const int direct_polls_;
  std::atomic<int> waiters_ = 0;
  std::atomic<uint64_t> waits_ = 0;

  // The transport's lock guards the rest.
  Agreement agreement_;
  Matcher matcher_;
  std::optional<StragglerProbe> straggler_probe_;
  std::optional<StragglerProbe> transfer_probe_;  // Only asks who answers.
  std::map<uint64_t, Failure> failures_;  // By round, from the current one on.
  timespec caught_up_ = {};
  std::function<absl::Status()> liveness_check_;

  // Of the current round.
  uint64_t round_ = 0;
  std::string name_;
  absl::Duration timeout_;
  uint64_t votes_ = 0;  // Cast so far.
  bool committed_ = false;
  bool follows_a_failure_ = true;
  std::weak_ptr<LocalGroup> group_;
  uint64_t calls_before_ = 0;  // The group's count of calls, less votes_.

  // Votes carry the first, and each process takes the largest.
  int generation_ = 1;
  int generation_used_ = 0;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_COORDINATOR_H_
