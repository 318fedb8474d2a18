#include "collectives/communicator_factory.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/cuda_backend.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/remote_agreement.h"
#include "collectives/local_group.h"
#include "collectives/nccl/nccl_factory.h"
#include "collectives/rank_table.h"
#include "device_thread/errors.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

absl::Status CheckAllHaveGpus(const CommunicatorRequest& request) {
  const auto other = std::ranges::find_if(
      request.gpus, [](std::optional<int> gpu) { return !gpu.has_value(); });
  if (other == request.gpus.end()) return absl::OkStatus();
  const auto rank = static_cast<int>(other - request.gpus.begin());
  return absl::InvalidArgumentError(
      absl::StrCat(RankLabel(rank, request.names[rank]),
                   " is not a GPU; leave the back end unset"));
}

absl::Status CannotUse(BackendKind backend, const absl::Status& reason) {
  return WithContext(reason, absl::StrCat("cannot use the back end \"",
                                          BackendName(backend), "\""));
}

NcclArithmetic ArithmeticOf(const CommunicatorRequest& request) {
  if (request.deterministic) return NcclArithmetic::kRankOrder;
  return request.native_reductions ? NcclArithmetic::kNative
                                   : NcclArithmetic::kWithinRules;
}

}  // namespace

CommunicatorFactory::CommunicatorFactory(CommunicatorRequest request)
    : request_(std::move(request)) {
  for (const std::optional<int> gpu : request_.gpus) {
    if (gpu) gpus_.push_back(*gpu);
  }
}

absl::StatusOr<std::unique_ptr<CommunicatorFactory>>
CommunicatorFactory::Create(CommunicatorRequest request) {
  if (request.deterministic && request.native_reductions) {
    return distributed::RefuseToJoin(
        request.processes,
        absl::InvalidArgumentError(
            "native_reductions does not combine values in rank order, as "
            "deterministic asks; set only one of them"),
        request.timeout);
  }
  const std::optional<BackendKind> forced = request.backend;
  std::unique_ptr<CommunicatorFactory> maker(
      new CommunicatorFactory(std::move(request)));
  if (maker->request_.processes.size() > 1) {
    PARDEV_RETURN_IF_ERROR(maker->JoinProcesses());
  } else if (!forced) {
    maker->AdoptTheBest();
  } else if (const absl::Status status = maker->Adopt(*forced); !status.ok()) {
    return CannotUse(*forced, status);
  }
  return maker;
}

absl::Status CommunicatorFactory::Adopt(BackendKind backend) {
  if (backend == BackendKind::kCuda) {
    PARDEV_RETURN_IF_ERROR(CheckAllHaveGpus(request_));
    PARDEV_RETURN_IF_ERROR(ConnectGpus(gpus_));
  } else if (backend == BackendKind::kNccl) {
    PARDEV_RETURN_IF_ERROR(CheckAllHaveGpus(request_));
    PARDEV_ASSIGN_OR_RETURN(nccl_,
                            CreateNcclFactory(gpus_, ArithmeticOf(request_)));
  } else if (backend == BackendKind::kMpi) {
    return absl::InvalidArgumentError(
        "it is for a device that spans processes; leave the back end unset");
  } else if (backend != BackendKind::kSharedMemory) {
    return absl::InvalidArgumentError("it is not a value of BackendKind");
  }
  backend_ = backend;
  return absl::OkStatus();
}

// Shared memory, which serves any ranks, stays if neither of the others can.
// NCCL refuses a repeated GPU, and one rank is not worth loading it for.
void CommunicatorFactory::AdoptTheBest() {
  if (gpus_.size() < request_.gpus.size()) return;
  BackendKind first = BackendKind::kNccl;
  BackendKind second = BackendKind::kCuda;
  const bool repeats =
      std::set(gpus_.begin(), gpus_.end()).size() < gpus_.size();
  if (request_.deterministic || repeats || gpus_.size() == 1) {
    std::swap(first, second);
  }
  if (!Adopt(first).ok()) Adopt(second).IgnoreError();
}

absl::Status CommunicatorFactory::JoinProcesses() {
  distributed::JoinRequest request = {
      .names = request_.names,
      .backend = request_.backend,
      .deterministic = request_.deterministic,
      .native_reductions = request_.native_reductions};
  const BackendKind wanted = request_.backend.value_or(BackendKind::kNccl);
  absl::StatusOr<std::vector<std::string>> gpus = std::vector<std::string>();
  if (wanted == BackendKind::kNccl) {
    gpus = OfferGpus();
  } else if (wanted != BackendKind::kMpi &&
             wanted != BackendKind::kSharedMemory) {
    gpus = absl::InvalidArgumentError(
        "it cannot span processes; leave the back end unset");
  }
  if (gpus.ok()) {
    request.gpus = *std::move(gpus);
  } else if (request_.backend) {
    request.refusal = CannotUse(wanted, gpus.status());
  }
  PARDEV_ASSIGN_OR_RETURN(
      coordinator_,
      distributed::Join(request_.processes, request, request_.timeout));
  const absl::Status& nccl = coordinator_->membership().nccl_status();
  if (!nccl.ok() && request_.backend == BackendKind::kNccl) {
    return CannotUse(wanted, nccl);
  }
  backend_ = nccl.ok() ? BackendKind::kNccl : coordinator_->transport().kind();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> CommunicatorFactory::OfferGpus() {
  PARDEV_RETURN_IF_ERROR(Adopt(BackendKind::kNccl));
  return nccl_->BusIds();
}

absl::StatusOr<bool> CommunicatorFactory::Reconnect(absl::Duration timeout) {
  if (backend_ != BackendKind::kNccl) return false;
  return nccl_->Reconnect(*coordinator_, timeout);
}

absl::Status CommunicatorFactory::EndRound(const CommunicatorSet& comms) {
  if (backend_ != BackendKind::kNccl) return absl::OkStatus();
  return nccl_->AwaitWork(*comms.group);
}

CommunicatorSet CommunicatorFactory::MakeSet(absl::Duration timeout) {
  switch (backend_) {
    case BackendKind::kCuda:
      return CreateCudaCommunicatorSet(gpus_, request_.names, timeout,
                                       Completion::kEnqueued);
    case BackendKind::kNccl:
      return coordinator_ != nullptr ? nccl_->MakeSetIn(coordinator_, timeout)
                                     : nccl_->MakeSet(request_.names, timeout);
    default:
      return coordinator_ != nullptr
                 ? distributed::CreateHostCommunicatorSet(coordinator_, timeout)
                 : CreateSharedMemoryCommunicatorSet(request_.names, timeout);
  }
}

}  // namespace pardev::internal
