// NCCL between the GPUs of one process, whose ranks meet in shared memory, and
// perhaps with those of other processes through a job.

#include "collectives/nccl/nccl_team.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/cuda/stream_use.h"
#include "collectives/group.h"
#include "collectives/mpi/job.h"
#include "collectives/mpi/job_group.h"
#include "collectives/mpi/matcher.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/ledger.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/link.h"
#include "collectives/nccl/mover.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/turn.h"
#include "collectives/team.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace nccl {
namespace {

// A process's place in a communicator that others share.
struct Membership {
  NcclId id;
  int first_rank;
  int size;
};

std::vector<std::string> LabelsOf(const Roster& roster, int first,
                                  size_t count) {
  std::vector<std::string> labels(count);
  for (std::string& label : labels) label = roster.Label(first++);
  return labels;
}

// This process's ranks of one NCCL communicator, counted from 0. It serves team
// after team, until its ledger fails. Thread-safe.
class Clique {
 public:
  Clique(std::vector<int> gpus, std::vector<std::string> labels,
         const std::optional<Membership>& membership = std::nullopt)
      : gpus_(std::move(gpus)),
        membership_(membership),
        ledger_(std::make_shared<Ledger>(std::move(labels))),
        turn_(std::make_shared<Turn>(gpus_, ledger_)),
        links_(gpus_.size()),
        uses_(gpus_.size()) {}

  ~Clique() {
    for (const std::unique_ptr<Link>& link : links_) {
      if (link != nullptr) link->ShutDown();
    }
  }

  int gpu(int rank) const { return gpus_[rank]; }
  Ledger& ledger() const { return *ledger_; }
  Link& link(int rank) const { return *links_[rank]; }
  Turn& turn() const { return *turn_; }
  StreamUse& use(int rank) { return uses_[rank]; }

  const std::optional<Membership>& membership() const { return membership_; }

  // Set once a peer may have enqueued a transfer that this process has not.
  std::atomic<bool>& out_of_step() { return out_of_step_; }

  // Makes all ranks connect, whether or not their replicas have come.
  absl::Status Start(absl::Duration timeout) {
    if (started_.load()) return absl::OkStatus();
    const std::scoped_lock lock(mutex_);
    PARDEV_RETURN_IF_ERROR(ledger_->status());
    if (started_.load()) return absl::OkStatus();
    const absl::Status status =
        CatchExceptions([&] { return CreateLinks(timeout); });
    if (!status.ok()) return ledger_->Fail(status);
    started_.store(true);
    return absl::OkStatus();
  }

  // A rank's work is enqueued between these two, under one claim.
  absl::Status Open(int rank, const Turn::Claim& claim,
                    const Deadline& deadline, Ledger::Kind kind) {
    Deadline waiting = deadline;
    PARDEV_RETURN_IF_ERROR(
        claim.Await([&] { return waiting.Check(ledger_->label(rank)); }));
    const StreamUse& mine = uses_[rank];
    PARDEV_RETURN_IF_ERROR(claim.Follow(mine.stream()));
    return ledger_->Open(rank, mine.stream(), mine.position(), deadline, kind);
  }

  absl::Status Close(int rank, const Turn::Claim& claim) {
    cuda::Stream& stream = uses_[rank].stream();
    PARDEV_ASSIGN_OR_RETURN(cuda::Mark end, ledger_->Close(rank, stream));
    claim.Lead(stream, std::move(end));
    return absl::OkStatus();
  }

  // Enqueues both ends of a matched transfer. The lock gives the transfers one
  // order on all streams; otherwise a ring of them would deadlock on the GPUs.
  absl::Status Transfer(const Call& send, const Call& receive,
                        const Deadline& deadline) {
    const int from = receive.peer;
    const int to = send.peer;
    cuda::Stream& source = uses_[from].stream();
    cuda::Stream& stream = uses_[to].stream();
    const std::scoped_lock lock(mutex_);
    const Turn::Claim claim(*turn_);
    PARDEV_RETURN_IF_ERROR(
        Open(from, claim, deadline, Ledger::Kind::kTransfer));
    PARDEV_RETURN_IF_ERROR(Open(to, claim, deadline, Ledger::Kind::kTransfer));
    uses_[to].DependOn(uses_[from]);
    cuda::CommitUse(stream, receive.output, uses_[to].position());
    // NCCL connects two ranks on first use, so each end may wait for the other.
    link(from).Submit({Send(send.input, send.bytes, to)}, source);
    link(to).Submit({Receive(receive.output, receive.bytes, from)}, stream);
    absl::Status status = link(from).AwaitEnqueued(deadline);
    status.Update(link(to).AwaitEnqueued(deadline));
    PARDEV_RETURN_IF_ERROR(status);
    PARDEV_RETURN_IF_ERROR(Close(from, claim));
    return Close(to, claim);
  }

 private:
  absl::Status CreateLinks(absl::Duration timeout) {
    const Library& library = *LoadLibrary();
    const int size = static_cast<int>(gpus_.size());
    Membership place = membership_.value_or(Membership{.size = size});
    if (!membership_) {
      PARDEV_ASSIGN_OR_RETURN(place.id, CreateNcclId());
    }
    for (int rank = 0; rank < size; ++rank) {
      PARDEV_ASSIGN_OR_RETURN(links_[rank], Link::Create({.library = &library,
                                                          .id = std::bit_cast<ncclUniqueId>(place.id),
                                                          .rank = place.first_rank + rank,
                                                          .size = place.size,
                                                          .gpu = gpus_[rank],
                                                          .ledger = ledger_,
                                                          .account = rank,
                                                          .timeout = timeout,
                                                          .turn = membership_ ? nullptr : turn_}));
    }
    return absl::OkStatus();
  }

  const std::vector<int> gpus_;
  const std::optional<Membership> membership_;
  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<Turn> turn_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<StreamUse> uses_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> out_of_step_ = false;
  std::mutex mutex_;
};

class TeamBackend final : public Backend {
 public:
  TeamBackend(std::shared_ptr<Clique> clique, std::shared_ptr<Group> group,
              mpi::Job* job, int rank, NcclArithmetic arithmetic)
      : clique_(std::move(clique)),
        group_(std::move(group)),
        job_(job),
        rank_(rank),
        mover_(group_->first_rank() + rank, group_->global_size(), arithmetic) {
  }

  absl::string_view name() const override {
    return BackendName(BackendKind::kNccl);
  }

  absl::Status Prepare(const Call& call, std::byte* /*note*/) override {
    set_algorithm("none");
    if (!MovesData(call)) return absl::OkStatus();
    return CatchExceptions([&] {
      PARDEV_RETURN_IF_ERROR(GetReady(call.input, WrittenBy(call)));
      return mover_.Prepare(call, use().stream());
    });
  }

  absl::Status Move(const Call& call, Meeting& meeting) override {
    if (!MovesData(call)) return absl::OkStatus();
    set_algorithm(mover_.algorithm());
    std::optional<Turn::Claim> claim;  // Until every rank has launched.
    Commit([&] {
      const Deadline deadline = Deadline::ForWork(group_, timeout(), call);
      PARDEV_RETURN_IF_ERROR(
          clique_->Open(rank_, claim.emplace(clique_->turn()), deadline,
                        Ledger::Kind::kCollective));
      use().DependOn(clique_->use((rank_ + 1) % meeting.size()));
      cuda::CommitUse(use().stream(), WrittenBy(call), use().position());
      PARDEV_RETURN_IF_ERROR(
          mover_.Move(call, meeting, clique_->link(rank_), deadline));
      return clique_->Close(rank_, *claim);
    }).IgnoreError();
    // A CUDA call that waited for this rank's kernel, cudaMalloc say, could
    // hold a lock that a peer needs to launch its own. So none goes on until
    // all have.
    meeting.Adjourn();
    return ledger().status();
  }

  bool spans_processes() const override { return job_ != nullptr; }

  absl::Status PrepareTransfer(const Call* send, const Call* receive) override {
    set_algorithm("nccl_native");
    const std::byte* input = send != nullptr ? send->input : nullptr;
    const std::byte* output = receive != nullptr ? receive->output : nullptr;
    return CatchExceptions([&] {
      if (input != nullptr || output != nullptr) {
        PARDEV_RETURN_IF_ERROR(GetReady(input, output));
      }
      return spans_processes() ? TransferInJob(send, receive)
                               : absl::OkStatus();
    });
  }

  absl::Status Receive(const Call& send, const Call& receive) override {
    if (!MovesData(receive)) return absl::OkStatus();
    return Commit([&] {
      if (receive.peer != rank_) {
        return clique_->Transfer(send, receive,
                                 Deadline::ForWork(group_, timeout(), receive));
      }
      cuda::CommitUse(use().stream(), receive.output, use().position());
      return cuda::Copy(use().stream(), receive.output, send.input,
                        receive.bytes);
    });
  }

  absl::Status FinishSend(const Call& /*send*/) override {
    return ledger().status();
  }

 private:
  Ledger& ledger() const { return clique_->ledger(); }
  StreamUse& use() const { return clique_->use(rank_); }

  absl::Status GetReady(const void* input, const void* output) {
    PARDEV_RETURN_IF_ERROR(
        use().Prepare(clique_->gpu(rank_), input, output, *group_, timeout()));
    if (connected_) return absl::OkStatus();
    PARDEV_RETURN_IF_ERROR(clique_->Start(timeout()));
    PARDEV_RETURN_IF_ERROR(clique_->link(rank_).AwaitConnection(
        Deadline::ForPeers(group_, timeout(), "connecting")));
    connected_ = true;
    return absl::OkStatus();
  }

  // Each end enqueues its own part, with both halves as one group.
  absl::Status TransferInJob(const Call* send, const Call* receive) {
    const auto match = [](const mpi::Halves& halves, mpi::Handle /*channel*/) {
      return halves.send.is_unmatched() || halves.receive.is_unmatched()
                 ? mpi::Job::Step::kWaiting
                 : mpi::Job::Step::kDone;
    };
    if (absl::Status matched = job_->Transfer(rank_, send, receive, match);
        !matched.ok()) {
      clique_->out_of_step() = true;
      return matched;
    }
    return Commit([&] {
      const auto operations = TransferOperations(send, receive);
      void* const output = receive != nullptr ? receive->output : nullptr;
      if (operations.empty()) return absl::OkStatus();
      const Deadline deadline = Deadline::ForWork(
          group_, timeout(), receive != nullptr ? *receive : *send);
      const Turn::Claim claim(clique_->turn());
      PARDEV_RETURN_IF_ERROR(
          clique_->Open(rank_, claim, deadline, Ledger::Kind::kTransfer));
      cuda::CommitUse(use().stream(), output, use().position());
      PARDEV_RETURN_IF_ERROR(
          clique_->link(rank_).Enqueue(operations, use().stream(), deadline));
      return clique_->Close(rank_, claim);
    });
  }

  // Peers may already have enqueued work that only an abort would end.
  template <typename Step>
  absl::Status Commit(Step step) {
    const absl::Status status = CatchExceptions(step);
    return status.ok() ? status : ledger().Fail(status);
  }

  const std::shared_ptr<Clique> clique_;
  const std::shared_ptr<Group> group_;
  mpi::Job* const job_;  // Or null. The group keeps it alive.
  const int rank_;
  Mover mover_;
  bool connected_ = false;
};

class Maker final : public NcclTeamMaker {
 public:
  Maker(std::vector<int> gpus, NcclArithmetic arithmetic)
      : gpus_(std::move(gpus)), arithmetic_(arithmetic) {}

  Team MakeTeam(std::vector<std::string> names,
                absl::Duration timeout) override {
    const auto group = std::make_shared<Group>(std::move(names));
    while (clique_ == nullptr || !clique_->ledger().Serve(group)) {
      clique_ = std::make_shared<Clique>(
          gpus_, LabelsOf(group->roster(), 0, gpus_.size()));
    }
    return Assemble(group, nullptr, timeout);
  }

  Team MakeTeamIn(const std::shared_ptr<mpi::Job>& job,
                  absl::Duration timeout) override {
    const std::shared_ptr<Group> group = mpi::CreateGroupIn(job);
    if (!clique_->ledger().Serve(group)) {
      group->Abort(clique_->ledger().status()).IgnoreError();
    }
    return Assemble(group, job.get(), timeout);
  }

  absl::StatusOr<std::vector<std::string>> BusIds() const override {
    std::vector<std::string> ids;
    for (const int gpu : gpus_) {
      char id[32] = {};
      PARDEV_RETURN_IF_ERROR(cuda::Check(
          cudaDeviceGetPCIBusId(id, sizeof(id) - 1, gpu), "identifying a GPU"));
      ids.emplace_back(id);
    }
    return ids;
  }

  std::optional<NcclId> UsableId() const override {
    if (clique_ == nullptr || clique_->ledger().failed() ||
        clique_->out_of_step()) {
      return std::nullopt;
    }
    return clique_->membership()->id;
  }

  uint64_t FirstUnfinished() override {
    return clique_ == nullptr ? Ledger::kNoStep
                              : clique_->ledger().FirstUnfinished();
  }

  void Confirm() override {
    if (clique_ != nullptr) clique_->ledger().Confirm();
  }

  void Abort(uint64_t first_unfinished) override {
    if (clique_ == nullptr) return;
    clique_->ledger().FailFrom(
        first_unfinished,
        absl::UnavailableError(
            "NCCL was aborted, since an execution failed with its work under "
            "way in some process"));
  }

  void Connect(const NcclId& id, const mpi::Job& job,
               absl::Duration timeout) override {
    const mpi::Census& census = job.census();
    clique_ = std::make_shared<Clique>(
        gpus_, LabelsOf(census.roster(), census.first_rank(), gpus_.size()),
        Membership{id, census.first_rank(), census.ranks()});
    // Another process's first transfer needs these ranks too.
    clique_->Start(timeout).IgnoreError();
  }

  absl::Status AwaitWork(const Group& group) override {
    Ledger& ledger = clique_->ledger();
    for (int rank = 0; rank < group.size(); ++rank) {
      PollUntil([&] {
        if (ledger.IsBusy(rank)) ledger.Review(rank);
        return !ledger.IsBusy(rank) || ledger.failed() || group.aborted();
      });
    }
    PARDEV_RETURN_IF_ERROR(ledger.status());
    return group.status();
  }

 private:
  Team Assemble(const std::shared_ptr<Group>& group, mpi::Job* job,
                absl::Duration timeout) const {
    return AssembleTeam(group, timeout, [&](int rank) {
      return std::make_unique<TeamBackend>(clique_, group, job, rank,
                                           arithmetic_);
    });
  }

  const std::vector<int> gpus_;
  const NcclArithmetic arithmetic_;
  std::shared_ptr<Clique> clique_;
};

}  // namespace
}  // namespace nccl

absl::Status CheckNcclLoads() { return nccl::LoadLibrary().status(); }

absl::StatusOr<std::unique_ptr<NcclTeamMaker>> CreateNcclTeamMaker(
    std::vector<int> gpus, NcclArithmetic arithmetic) {
  for (const int gpu : gpus) {
    PARDEV_RETURN_IF_ERROR(cuda::CheckDevice(gpu));
    if (std::ranges::count(gpus, gpu) > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("NCCL cannot put two ranks on gpu:", gpu,
                       "; use distinct GPUs, or another back end"));
    }
  }
  PARDEV_RETURN_IF_ERROR(CheckNcclLoads());
  return std::make_unique<nccl::Maker>(std::move(gpus), arithmetic);
}

}  // namespace pardev::internal
