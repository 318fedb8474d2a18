#include "collectives/mpi/bootstrap.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/mpi_transport.h"
#include "collectives/mpi/session.h"
#include "device_thread/fork_guard.h"
#include "device_thread/poller.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// What MPI's processes tell each other beside the protocol's records.
struct SessionRecord {
  uint32_t nonce;               // Differs from group to group.
  uint32_t wants_exit_barrier;  // See Session.
};

// The steps before there is a transport. It holds all the memory that MPI uses,
// so that it can be abandoned.
class Bootstrap {
 public:
  Bootstrap(Session& session, const ProcessGroup& group, absl::Duration timeout)
      : session_(session),
        mpi_(session.library()),
        group_(group),
        timeout_(timeout) {}

  absl::StatusOr<std::shared_ptr<Coordinator>> Run(
      const distributed::JoinRequest& request) {
    Session::Lock lock = session_.Acquire();
    if (session_.ended()) return Session::EndedError();
    session_.ReleaseClosedTransports();
    PARDEV_ASSIGN_OR_RETURN(const Handle parent,
                            mpi_.FromFortran(*group_.mpi_communicator()));
    // Before the lock is let go, so that all processes pick the same bootstrap.
    const SessionRecord own = {
        .nonce = static_cast<uint32_t>(Clock::now().time_since_epoch().count()),
        .wants_exit_barrier =
            parent == mpi_.world && session_.ClaimExitBarrier()};
    PARDEV_RETURN_IF_ERROR(
        Await(lock, mpi_.comm_idup(parent, &communicator_, &request_)));
    mpi_.comm_set_errhandler(communicator_, mpi_.errors_return);

    std::vector<SessionRecord> sessions(group_.size(), own);
    absl::StatusOr<Membership> membership =
        ExchangeRecords(lock, request, sessions);
    if (!membership.ok()) {
      if (!in_use_) mpi_.comm_free(&communicator_);
      return membership.status();
    }
    auto transport =
        std::make_shared<MpiTransport>(session_, communicator_, group_.index(),
                                       group_.size(), sessions[0].nonce);
    session_.Adopt(transport);
    return std::make_shared<Coordinator>(std::move(transport),
                                         *std::move(membership));
  }

  bool is_in_use() const { return in_use_; }

 private:
  absl::StatusOr<Membership> ExchangeRecords(
      Session::Lock& lock, const distributed::JoinRequest& request,
      std::vector<SessionRecord>& sessions) {
    const auto exchange = [&](absl::Span<std::byte> bytes,
                              absl::Span<const int> parts) {
      return AllGather(lock, bytes, parts);
    };
    PARDEV_RETURN_IF_ERROR(distributed::ExchangeVersions(group_, exchange));
    PARDEV_RETURN_IF_ERROR(
        exchange(distributed::BytesOf(sessions),
                 std::vector<int>(group_.size(), sizeof(SessionRecord))));
    if (std::ranges::all_of(sessions, &SessionRecord::wants_exit_barrier)) {
      PARDEV_RETURN_IF_ERROR(Await(
          lock, mpi_.comm_idup(communicator_, &exit_communicator_, &request_)));
      session_.SetExitBarrier(exit_communicator_);
    }
    return distributed::ExchangeMembership(group_, request, exchange);
  }

  absl::Status AllGather(Session::Lock& lock, absl::Span<std::byte> bytes,
                         absl::Span<const int> parts) {
    bytes_.assign(bytes.begin(), bytes.end());
    counts_.assign(parts.begin(), parts.end());
    offsets_.assign(1, 0);
    for (const int count : counts_) offsets_.push_back(offsets_.back() + count);
    PARDEV_RETURN_IF_ERROR(
        Await(lock, mpi_.iallgatherv(mpi_.in_place, 0, mpi_.byte, bytes_.data(),
                                     counts_.data(), offsets_.data(), mpi_.byte,
                                     communicator_, &request_)));
    std::ranges::copy(bytes_, bytes.begin());
    return absl::OkStatus();
  }

  absl::Status Await(Session::Lock& lock, int result) {
    in_use_ = true;
    PARDEV_RETURN_IF_ERROR(mpi_.Check(result, "joining the other processes"));
    for (Poller poller(Poller::Spin::kNever); poller.elapsed() <= timeout_;) {
      PARDEV_ASSIGN_OR_RETURN(const bool completed, mpi_.Test(request_));
      if (completed) {
        in_use_ = false;
        return absl::OkStatus();
      }
      lock.unlock();
      poller.Pause();
      lock.lock();
      if (session_.ended()) return Session::EndedError();
    }
    session_.SuspectTheOthers();
    return absl::DeadlineExceededError(absl::StrCat(
        "not all of the ", group_.size(), " processes have joined after ",
        absl::FormatDuration(timeout_),
        "; create the device in every one of them, in the same order"));
  }

  Session& session_;
  const Library& mpi_;
  const ProcessGroup group_;
  const absl::Duration timeout_;
  Handle communicator_ = 0;
  Handle exit_communicator_ = 0;
  Handle request_ = 0;
  bool in_use_ = false;
  std::vector<std::byte> bytes_;
  std::vector<int> counts_;
  std::vector<int> offsets_;
};

class Connector final : public distributed::Connector {
 public:
  absl::StatusOr<std::shared_ptr<Coordinator>> Connect(
      const ProcessGroup& processes, const distributed::JoinRequest& request,
      absl::Duration timeout) override {
    PARDEV_ASSIGN_OR_RETURN(Session* const session, Session::Get());
    auto bootstrap = std::make_unique<Bootstrap>(*session, processes, timeout);
    absl::StatusOr<std::shared_ptr<Coordinator>> coordinator =
        bootstrap->Run(request);
    if (bootstrap->is_in_use()) Abandon(std::move(bootstrap));
    return coordinator;
  }
};

}  // namespace

distributed::Connector& MpiConnector() {
  static auto* const connector = new Connector;
  return *connector;
}

}  // namespace pardev::internal::mpi
