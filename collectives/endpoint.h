#ifndef PARDEV_COLLECTIVES_ENDPOINT_H_
#define PARDEV_COLLECTIVES_ENDPOINT_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/local_group.h"
#include "collectives/pending_transfer.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/communicator.h"

namespace pardev::internal {

class StartedCalls;

// Hears of each call that a rank has finished, on that rank's thread.
class CallObserver {
 public:
  virtual ~CallObserver() = default;

  // The rank waited for its peers from `start` until `met`.
  virtual void OnCall(int rank, const Signature& signature,
                      Clock::time_point start, Clock::time_point met,
                      const absl::Status& status) = 0;
};

// One rank's side of the failure rules, for every back end: it checks a call,
// waits for the peers under a deadline, compares their calls, and only then
// hands over to the back end. Any failure aborts the group. In a job, the first
// rank then waits likewise for the other processes.
//
// Once a call is posted, peers may take its pointers, so nothing may throw:
// even the building of an error's message is guarded.
class alignas(kCacheAlignment) Endpoint {
 public:
  Endpoint(std::shared_ptr<LocalGroup> group, int rank,
           std::unique_ptr<Backend> backend, absl::Duration timeout);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  // Leaves the group for good.
  ~Endpoint();

  static Endpoint& Of(Communicator& communicator) {
    return *communicator.endpoint_;
  }

  int global_rank() const { return group_->first_rank() + rank_; }
  int rank() const { return rank_; }
  uint64_t collectives() const { return number_; }  // Entered so far.
  LocalGroup& group() const { return *group_; }
  const Backend& backend() const { return *backend_; }
  // Whether the ranks see the details of each other's calls.
  bool shares_details() const {
    return group_->others() != nullptr ||
           backend_->local_transfers() != nullptr;
  }

  // Applies to the calls that follow. See RankTable::Leave for rounds.
  // `observer` may be null, and is not owned.
  void SetRound(uint64_t round, absl::Duration timeout,
                CallObserver* observer) {
    // Started calls may be reading all of these.
    if (round == round_ && timeout == timeout_ && observer == observer_) return;
    if (round != round_) group_->rank_table().BeginRound(rank_, round);
    round_ = round;
    timeout_ = timeout;
    backend_->set_timeout(timeout);
    observer_ = observer;
  }

  // For the calls that follow, of a communicator that has no rounds.
  void SetTimeout(absl::Duration timeout);

  absl::Status Collective(Call& call);

  // Communicator::Split.
  absl::StatusOr<std::unique_ptr<Communicator>> Split(int color, int key);
  // For a result of that, which must then not outlive the observer of `parent`.
  void ObserveAs(const Endpoint& parent) {
    observer_ = parent.observer_;
    observed_rank_ = parent.observed_rank_;
  }

  // The last collective, which must have succeeded.
  CallContext context() const { return {*group_, rank_, number_}; }

  // Either call may be null.
  absl::Status Transfer(Call* send, Call* receive);

  // Readies this rank for calls that go on beside its thread.
  StartedCalls& BeginAsynchronous();
  // Blocks until all of those have finished.
  void FinishAsynchronous() {
    if (started_ != nullptr) FinishStartedCalls();
  }

  // The steps of a transfer that does not block, for any thread. The last must
  // follow the first, whatever that returns. See Request for the second.
  absl::Status StartTransfer(Call& call, PendingTransfer& transfer);
  bool WaitFor(const PendingTransfer& transfer, absl::Duration duration);
  absl::Status Finish(Transfers transfers, Clock::time_point* met = nullptr);

  // Aborts the group because this rank's call has a bad argument.
  absl::Status Refuse(const Signature& call, const absl::Status& error);

 private:
  enum class ArrivalState : uint8_t { kComplete, kOpen, kAborted, kPeerExited };

  template <typename Body>
  absl::Status Observe(const Signature& call, Body body) {
    if (observer_ == nullptr) return body(nullptr);
    const Clock::time_point start = Clock::now();
    Clock::time_point met = Clock::time_point::max();
    absl::Status status = body(&met);
    observer_->OnCall(observed_rank_, call, start, std::min(met, Clock::now()),
                      status);
    return status;
  }
  void FinishStartedCalls();

  absl::Status Admit(Call& call);
  absl::Status RunCollective(Call& call, Clock::time_point* met);
  absl::Status RunAdmitted(const Call& call, Clock::time_point* met);
  absl::Status AwaitPeers(const Call& call);
  // Moves `first_missing` past the ranks that have arrived, or to one that has
  // exited.
  ArrivalState CheckArrivals(int& first_missing) const;
  bool HasExited(int rank) const;
  absl::Status CheckPeersAgree(const Call& call) const;

  absl::Status CreateSubgroups(const CallContext& context);
  absl::Status MoveByTransfers(const Call& call, const CallContext& context);
  absl::Status MoveBetween(const Call* send, const Call* receive,
                           Clock::time_point* met = nullptr);
  absl::Status Post(Transfers transfers);
  absl::Status FinishAmongThreads(PendingTransfer& transfer,
                                  const PendingTransfer& other,
                                  Clock::time_point* met);
  bool AwaitMatch(PendingTransfer& transfer, const PendingTransfer& other);
  bool CannotMatch(const PendingTransfer& transfer) const;

  absl::Status AbsenceError(const Call& call, int peer, bool blocking) const;
  absl::Status TimeoutError(const Call& call, const std::string& missing) const;

  std::shared_ptr<LocalGroup> group_;
  int rank_;
  std::unique_ptr<Backend> backend_;
  absl::Duration timeout_;
  uint64_t round_ = 1;
  uint64_t number_ = 0;   // Of the last collective.
  bool arrived_ = false;  // At that collective.
  CallObserver* observer_ = nullptr;
  int observed_rank_ = rank_;  // For a group from Split, that in the first.
  std::unique_ptr<StartedCalls> started_;  // Or null.
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_ENDPOINT_H_
