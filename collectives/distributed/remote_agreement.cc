#include "collectives/distributed/remote_agreement.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/agreement.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/transport.h"
#include "collectives/group.h"
#include "collectives/other_processes.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

// The part of an all-gather's signature that differs from rank to rank.
struct RowClaim {
  int64_t rows;
  int64_t first_row;
  int64_t total_rows;
};

absl::Status ShareRows(Coordinator& coordinator, Group& group, const Call& call,
                       const Meeting& meeting) {
  const Membership& membership = coordinator.membership();
  std::vector<RowClaim> claims(membership.ranks());
  std::vector<int> parts(membership.processes());
  for (int process = 0; process < membership.processes(); ++process) {
    parts[process] = membership.RanksOf(process) * sizeof(RowClaim);
  }
  for (int rank = 0; rank < meeting.size(); ++rank) {
    const Signature own = meeting.SignatureOf(rank);
    claims[membership.first_rank() + rank] = {own.rows(), own.first_row,
                                              own.total_rows};
  }
  PARDEV_RETURN_IF_ERROR(
      coordinator.transport().AllGather(coordinator, BytesOf(claims), parts));

  std::vector<Shard>& rows = group.gathered_rows();
  rows.resize(membership.ranks());
  for (int rank = 0; rank < membership.ranks(); ++rank) {
    rows[rank] = {claims[rank].first_row, claims[rank].rows};
  }
  if (call.kind != CallKind::kAllGather) return absl::OkStatus();
  std::vector<Shape> shapes(membership.ranks(),
                            Shape(call.shape.begin(), call.shape.end()));
  return CheckGatheredRows(membership.roster(), [&](int rank) {
    if (!call.shape.empty()) shapes[rank][0] = claims[rank].rows;
    return Signature{.kind = call.kind,
                     .dtype = call.dtype,
                     .shape = shapes[rank],
                     .first_row = claims[rank].first_row,
                     .total_rows = claims[rank].total_rows};
  });
}

class RemoteAgreement final : public OtherProcesses {
 public:
  explicit RemoteAgreement(std::shared_ptr<Coordinator> coordinator)
      : coordinator_(std::move(coordinator)) {}

  absl::Status ObtainConsent(Group& group, const Call& call,
                             const Meeting& meeting,
                             Backend& backend) override {
    for (int rank = 1; rank < meeting.size(); ++rank) {
      PARDEV_RETURN_IF_ERROR(CheckSameCall(group.roster(), 0, call, rank,
                                           meeting.SignatureOf(rank)));
    }
    PARDEV_RETURN_IF_ERROR(coordinator_->Agree(call, [&](std::byte* room) {
      return backend.Enclose(call, meeting, room);
    }));
    if (call.kind != CallKind::kAllGather &&
        call.kind != CallKind::kAllGatherRows) {
      return absl::OkStatus();
    }
    return coordinator_->RenewChannelOnException(
        [&] { return ShareRows(*coordinator_, group, call, meeting); });
  }

  void OnAbort(const Group& group, const absl::Status& cause) override {
    coordinator_->OnAbort(group, cause);
  }

 private:
  const std::shared_ptr<Coordinator> coordinator_;
};

}  // namespace

std::shared_ptr<Group> CreateGroupIn(std::shared_ptr<Coordinator> coordinator) {
  const Membership& membership = coordinator->membership();
  return std::make_shared<Group>(
      membership.LocalNames(),
      Group::Place{.first_rank = membership.first_rank(),
                   .global_size = membership.ranks(),
                   .may_spin = membership.may_spin()},
      std::make_unique<RemoteAgreement>(std::move(coordinator)));
}

Team CreateHostTeam(const std::shared_ptr<Coordinator>& coordinator,
                    bool deterministic, absl::Duration timeout) {
  return AssembleTeam(CreateGroupIn(coordinator), timeout, [&](int rank) {
    return coordinator->transport().CreateBackend(*coordinator, rank,
                                                  deterministic);
  });
}

}  // namespace pardev::internal::distributed
