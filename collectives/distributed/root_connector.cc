#include "collectives/distributed/root_connector.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/transport.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {

absl::Status RootConnector::ConnectRoot(absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  if (index_on_host()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return EnsureRoot(timeout);
}

absl::Status RootConnector::EnsureRoot(absl::Duration timeout) {
  if (root_ != nullptr) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(
      root_, CatchExceptions([&] { return options_.connect_root(timeout); }));
  index_on_host_.store(root_->membership().index_on_host());
  for (size_t i = 0; i < missed_.size(); ++i) root_->Fail(i + 1, missed_[i]);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Coordinator>> RootConnector::Connect(
    const ProcessGroup& /*processes*/, const JoinRequest& request,
    absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  const std::scoped_lock lock(mutex_);
  ++rounds_;
  if (absl::Status status = EnsureRoot(timeout); !status.ok()) {
    missed_.push_back(status);
    return status;
  }
  root_->Begin(rounds_, "", timeout);
  absl::StatusOr<std::shared_ptr<Coordinator>> result = CatchExceptions([&] {
    return root_->RenewChannelOnException(
        [&] { return Branch(request, timeout); });
  });
  if (!result.ok()) root_->Fail(rounds_, result.status());
  return result;
}

absl::StatusOr<std::shared_ptr<Coordinator>> RootConnector::Branch(
    const JoinRequest& request, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(
      root_->Barrier("the creation of a device or communicator"));
  timeout = std::max(timeout, kSetUpTimeout);
  root_->set_timeout(timeout);
  Transport& root = root_->transport();
  PARDEV_ASSIGN_OR_RETURN(
      Membership membership,
      ExchangeMembership(
          root.index(), root.size(), request,
          [&](absl::Span<std::byte> bytes, absl::Span<const int> parts) {
            return root.AllGather(*root_, bytes, parts);
          }));
  if (request.backend == BackendKind::kMpi && options_.with_mpi != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(const ProcessGroup processes, options_.with_mpi());
    return Of(processes).Connect(processes, request, timeout);
  }
  if (!options_.warning.empty()) membership.AddWarning(options_.warning);
  PARDEV_ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport,
                          root.Branch(*root_, &membership, request.backend));
  return std::make_shared<Coordinator>(std::move(transport),
                                       std::move(membership));
}

}  // namespace pardev::internal::distributed
