#include "collectives/mpi/join.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/job.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/session.h"
#include "collectives/mpi/wire.h"
#include "device_thread/fork_guard.h"
#include "device_thread/poller.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// The steps before there is a job. It holds all the memory that MPI uses, so
// that it can be abandoned.
class Gathering {
 public:
  Gathering(Session& session, const ProcessGroup& group, absl::Duration timeout)
      : session_(session),
        mpi_(session.library()),
        group_(group),
        timeout_(timeout),
        processes_(group.size()) {}

  absl::StatusOr<std::shared_ptr<Job>> Run(const Application& application) {
    Session::Lock lock = session_.Acquire();
    if (session_.ended()) return Session::EndedError();
    session_.ReleaseClosedWires();
    PARDEV_ASSIGN_OR_RETURN(const Handle parent,
                            mpi_.FromFortran(*group_.mpi_communicator()));
    // Before the lock is let go, so that all processes pick the same gathering.
    const bool wants_exit_barrier =
        parent == mpi_.world && session_.ClaimExitBarrier();
    PARDEV_RETURN_IF_ERROR(
        Await(lock, mpi_.comm_idup(parent, &communicator_, &request_)));
    mpi_.comm_set_errhandler(communicator_, mpi_.errors_return);

    processes_[group_.index()] = ProcessRecord::Of(application);
    processes_[group_.index()].wants_exit_barrier = wants_exit_barrier;
    counts_.assign(group_.size(), sizeof(ProcessRecord));
    PARDEV_RETURN_IF_ERROR(Share(lock, processes_.data()));
    if (std::ranges::all_of(processes_, &ProcessRecord::wants_exit_barrier)) {
      PARDEV_RETURN_IF_ERROR(Await(
          lock, mpi_.comm_idup(communicator_, &exit_communicator_, &request_)));
      session_.SetExitBarrier(exit_communicator_);
    }
    if (absl::Status refusal = Census::Check(processes_); !refusal.ok()) {
      mpi_.comm_free(&communicator_);
      return refusal;
    }

    for (int process = 0; process < group_.size(); ++process) {
      const size_t first = ranks_.size();
      ranks_.resize(first + processes_[process].ranks);
      counts_[process] = processes_[process].ranks * sizeof(RankRecord);
      if (process != group_.index()) continue;
      std::ranges::copy(RankRecord::Of(application), &ranks_[first]);
    }
    PARDEV_RETURN_IF_ERROR(Share(lock, ranks_.data()));

    auto wire = std::make_shared<Wire>(mpi_, communicator_, group_.index(),
                                       group_.size(), processes_[0].nonce);
    session_.Adopt(wire);
    return std::make_shared<Job>(session_, std::move(wire), processes_, ranks_);
  }

  bool is_in_use() const { return in_use_; }

 private:
  // Fills in the other processes' parts of `records`.
  absl::Status Share(Session::Lock& lock, void* records) {
    offsets_.assign(1, 0);
    for (const int count : counts_) offsets_.push_back(offsets_.back() + count);
    return Await(lock, mpi_.iallgatherv(mpi_.in_place, 0, mpi_.byte, records,
                                        counts_.data(), offsets_.data(),
                                        mpi_.byte, communicator_, &request_));
  }

  absl::Status Await(Session::Lock& lock, int result) {
    PARDEV_RETURN_IF_ERROR(mpi_.Check(result, "joining the other processes"));
    in_use_ = true;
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
    session_.DoubtTheOthers();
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
  std::vector<ProcessRecord> processes_;
  std::vector<RankRecord> ranks_;
  std::vector<int> counts_;
  std::vector<int> offsets_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Job>> Join(const ProcessGroup& processes,
                                          const Application& application,
                                          absl::Duration timeout) {
  timeout = std::max(timeout, absl::Minutes(1));
  PARDEV_ASSIGN_OR_RETURN(Session* const session, Session::Get());
  auto gathering = std::make_unique<Gathering>(*session, processes, timeout);
  absl::StatusOr<std::shared_ptr<Job>> job = gathering->Run(application);
  if (gathering->is_in_use()) Abandon(std::move(gathering));
  PARDEV_RETURN_IF_ERROR(job.status());
  // This connects the neighbours, so that a notice needs nothing of its sender
  // once it has been sent.
  (*job)->Begin(0, "joining", timeout);
  PARDEV_RETURN_IF_ERROR((*job)->Meet("joining"));
  return job;
}

absl::Status RefuseToJoin(const ProcessGroup& processes,
                          const absl::Status& error, absl::Duration timeout) {
  if (processes.size() == 1) return error;
  const absl::Status status =
      Join(processes, {.refusal = error}, timeout).status();
  return status.code() == error.code() ? status : error;
}

}  // namespace pardev::internal::mpi
