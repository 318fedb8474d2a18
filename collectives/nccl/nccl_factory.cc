// NCCL between the GPUs of one process, whose ranks meet in shared memory, and
// perhaps with those of other processes through a coordinator.

#include "collectives/nccl/nccl_factory.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/backend.h"
#include "collectives/communicator_set.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/remote_agreement.h"
#include "collectives/local_group.h"
#include "collectives/nccl/clique.h"
#include "collectives/nccl/clique_backend.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/reconnect.h"
#include "collectives/nccl/work_tracker.h"
#include "device_thread/poller.h"
#include "gpu/device.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace nccl {
namespace {

std::vector<std::string> LabelsOf(const RankTable& rank_table, int first,
                                  size_t count) {
  std::vector<std::string> labels(count);
  for (std::string& label : labels) label = rank_table.Label(first++);
  return labels;
}

class Factory final : public NcclFactory {
 public:
  Factory(std::vector<int> gpus, NcclArithmetic arithmetic)
      : gpus_(std::move(gpus)), arithmetic_(arithmetic) {}

  CommunicatorSet MakeSet(std::vector<std::string> names,
                          absl::Duration timeout) override {
    const auto group = std::make_shared<LocalGroup>(std::move(names));
    while (clique_ == nullptr || !clique_->tracker().Bind(group)) {
      clique_ = std::make_shared<Clique>(
          gpus_, LabelsOf(group->rank_table(), 0, gpus_.size()));
    }
    return Assemble(group, nullptr, timeout);
  }

  CommunicatorSet MakeSetIn(
      const std::shared_ptr<distributed::Coordinator>& coordinator,
      absl::Duration timeout) override {
    const std::shared_ptr<LocalGroup> group =
        distributed::CreateGroupIn(coordinator);
    if (!clique_->tracker().Bind(group)) {
      group->Abort(clique_->tracker().status()).IgnoreError();
    }
    return Assemble(group, coordinator.get(), timeout);
  }

  absl::StatusOr<std::vector<std::string>> BusIds() const override {
    const char* const host = std::getenv("NCCL_HOSTID");
    // A hash, since the ids have little room.
    const size_t host_hash =
        std::hash<std::string_view>()(host == nullptr ? "" : host);
    std::vector<std::string> ids;
    for (const int gpu : gpus_) {
      char id[32] = {};
      PARDEV_RETURN_IF_ERROR(cuda::Check(
          cudaDeviceGetPCIBusId(id, sizeof(id) - 1, gpu), "identifying a GPU"));
      ids.push_back(absl::StrCat(id, "@", absl::Hex(host_hash)));
    }
    return ids;
  }

  // A round that succeeded has left the communicators whole in every process.
  absl::StatusOr<bool> Reconnect(distributed::Coordinator& coordinator,
                                 absl::Duration timeout) override {
    if (!coordinator.follows_a_failure()) {
      if (clique_ != nullptr) clique_->tracker().Confirm();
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
        LabelsOf(membership.rank_table(), membership.first_rank(),
                 gpus_.size()),
        Placement{id, membership.first_rank(), membership.ranks()});
    // Another process's first transfer needs these ranks too. A failure shows
    // in the next communicator set.
    clique_->Start(timeout).IgnoreError();
    return true;
  }

  absl::Status AwaitWork(const LocalGroup& group) override {
    WorkTracker& tracker = clique_->tracker();
    for (int rank = 0; rank < group.size(); ++rank) {
      PollUntil([&] {
        if (tracker.IsBusy(rank)) tracker.Review(rank);
        return !tracker.IsBusy(rank) || tracker.failed() || group.aborted();
      });
    }
    PARDEV_RETURN_IF_ERROR(tracker.status());
    return group.status();
  }

 private:
  std::optional<NcclId> UsableId(
      const distributed::Coordinator& coordinator) const {
    if (clique_ == nullptr || clique_->tracker().is_lost() ||
        clique_->out_of_step() || coordinator.generation() != generation_) {
      return std::nullopt;
    }
    return clique_->placement()->id;
  }

  // Another process's abort may have fed garbage to the calls that were
  // unfinished there, so those fail here even if they have ended.
  absl::Status Abort(distributed::Coordinator& coordinator) {
    const WorkTracker::Step own = clique_ == nullptr
                                      ? WorkTracker::kNoStep
                                      : clique_->tracker().FirstUnfinished();
    PARDEV_ASSIGN_OR_RETURN(const uint64_t first_unfinished,
                            FirstUnfinishedOfAll(coordinator, own));
    if (clique_ == nullptr) return absl::OkStatus();
    clique_->tracker().FailFrom(
        first_unfinished,
        absl::UnavailableError(
            "NCCL was aborted, since an execution failed with its work under "
            "way in some process"));
    return absl::OkStatus();
  }

  CommunicatorSet Assemble(const std::shared_ptr<LocalGroup>& group,
                           distributed::Coordinator* coordinator,
                           absl::Duration timeout) const {
    return AssembleCommunicatorSet(group, timeout, [&](int rank) {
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

absl::StatusOr<std::unique_ptr<NcclFactory>> CreateNcclFactory(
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
  return std::make_unique<nccl::Factory>(std::move(gpus), arithmetic);
}

}  // namespace pardev::internal
