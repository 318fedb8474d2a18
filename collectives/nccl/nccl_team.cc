// NCCL between the GPUs of one process, whose ranks meet in shared memory, and
// perhaps with those of other processes through a job.

#include "collectives/nccl/nccl_team.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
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
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/matcher.h"
#include "collectives/distributed/remote_agreement.h"
#include "collectives/group.h"
#include "collectives/nccl/clique.h"
#include "collectives/nccl/clique_backend.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/ledger.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/reconnect.h"
#include "collectives/team.h"
#include "device_thread/poller.h"
#include "gpu/device.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace nccl {
namespace {

std::vector<std::string> LabelsOf(const Roster& roster, int first,
                                  size_t count) {
  std::vector<std::string> labels(count);
  for (std::string& label : labels) label = roster.Label(first++);
  return labels;
}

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

  Team MakeTeamIn(const std::shared_ptr<distributed::Coordinator>& coordinator,
                  absl::Duration timeout) override {
    const std::shared_ptr<Group> group =
        distributed::CreateGroupIn(coordinator);
    if (!clique_->ledger().Serve(group)) {
      group->Abort(clique_->ledger().status()).IgnoreError();
    }
    return Assemble(group, coordinator.get(), timeout);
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

  // A round that succeeded has left the communicators whole in every process.
  absl::StatusOr<bool> Reconnect(distributed::Coordinator& coordinator,
                                 absl::Duration timeout) override {
    if (!coordinator.follows_a_failure()) {
      if (clique_ != nullptr) clique_->ledger().Confirm();
      return false;
    }
    PARDEV_RETURN_IF_ERROR(coordinator.Barrier("the check of NCCL"));
    PARDEV_ASSIGN_OR_RETURN(const bool is_usable,
                            AllHaveId(coordinator, UsableId(coordinator)));
    if (is_usable) return false;
    PARDEV_RETURN_IF_ERROR(Abort(coordinator));
    PARDEV_ASSIGN_OR_RETURN(const NcclId id, ShareNewId(coordinator));
    generation_ = coordinator.generation();
    const distributed::Membership& membership = coordinator.membership();
    clique_ = std::make_shared<Clique>(
        gpus_,
        LabelsOf(membership.roster(), membership.first_rank(), gpus_.size()),
        Placement{id, membership.first_rank(), membership.ranks()});
    // Another process's first transfer needs these ranks too. A failure shows
    // in the next team.
    clique_->Start(timeout).IgnoreError();
    return true;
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
  std::optional<NcclId> UsableId(
      const distributed::Coordinator& coordinator) const {
    if (clique_ == nullptr || clique_->ledger().failed() ||
        clique_->out_of_step() || coordinator.generation() != generation_) {
      return std::nullopt;
    }
    return clique_->placement()->id;
  }

  // Another process's abort may have fed garbage to the calls that were
  // unfinished there, so those fail here even if they have ended.
  absl::Status Abort(distributed::Coordinator& coordinator) {
    PARDEV_ASSIGN_OR_RETURN(const uint64_t first_unfinished,
        FirstUnfinishedOfAll(coordinator, clique_ == nullptr ? Ledger::kNoStep : clique_->ledger().FirstUnfinished()));
    if (clique_ == nullptr) return absl::OkStatus();
    clique_->ledger().FailFrom(
        first_unfinished,
        absl::UnavailableError(
            "NCCL was aborted, since an execution failed with its work under "
            "way in some process"));
    return absl::OkStatus();
  }

  Team Assemble(const std::shared_ptr<Group>& group,
                distributed::Coordinator* coordinator,
                absl::Duration timeout) const {
    return AssembleTeam(group, timeout, [&](int rank) {
      return CreateCliqueBackend(clique_, group, coordinator, rank,
                                 arithmetic_);
    });
  }

  const std::vector<int> gpus_;
  const NcclArithmetic arithmetic_;
  std::shared_ptr<Clique> clique_;
  int generation_ = 0;  // The coordinator's, when NCCL last connected.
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
