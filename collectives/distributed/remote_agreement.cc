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
#include "collectives/local_group.h"
#include "collectives/remote_peers.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

// The part of an all-gather's signature that differs from rank to rank.
struct RowPlacement {
  int64_t rows;
  int64_t first_row;
  int64_t total_rows;
};

absl::Status ShareRows(Coordinator& coordinator, LocalGroup& group,
                       const Call& call, const CallContext& context) {
  const Membership& membership = coordinator.membership();
  std::vector<RowPlacement> placements(membership.ranks());
  std::vector<int> parts(membership.processes());
  for (int process = 0; process < membership.processes(); ++process) {
    parts[process] = membership.RanksOf(process) * sizeof(RowPlacement);
  }
  for (int rank = 0; rank < context.size(); ++rank) {
    const Signature own = context.SignatureOf(rank);
    placements[membership.first_rank() + rank] = {own.rows(), own.first_row,
                                                  own.total_rows};
  }
  PARDEV_RETURN_IF_ERROR(coordinator.transport().AllGather(
      coordinator, BytesOf(placements), parts));

  std::vector<Shard>& rows = group.gathered_rows();
  rows.resize(membership.ranks());
  for (int rank = 0; rank < membership.ranks(); ++rank) {
    rows[rank] = {placements[rank].first_row, placements[rank].rows};
  }
  if (call.kind != CallKind::kAllGather) return absl::OkStatus();
  std::vector<Shape> shapes(membership.ranks(),
                            Shape(call.shape.begin(), call.shape.end()));
  return CheckGatheredRows(membership.rank_table(), [&](int rank) {
    if (!call.shape.empty()) shapes[rank][0] = placements[rank].rows;
    return Signature{.kind = call.kind,
                     .dtype = call.dtype,
                     .shape = shapes[rank],
                     .first_row = placements[rank].first_row,
                     .total_rows = placements[rank].total_rows};
  });
}

class RemoteAgreement final : public RemotePeers {
 public:
  explicit RemoteAgreement(std::shared_ptr<Coordinator> coordinator)
      : coordinator_(std::move(coordinator)) {}

  absl::Status Agree(LocalGroup& group, const Call& call,
                     const CallContext& context, Backend& backend) override {
    for (int rank = 1; rank < context.size(); ++rank) {
      PARDEV_RETURN_IF_ERROR(CheckSameCall(group.rank_table(), 0, call, rank,
                                           context.SignatureOf(rank)));
    }
    PARDEV_RETURN_IF_ERROR(coordinator_->Agree(call, [&](std::byte* room) {
      return backend.WriteInlinePayload(call, context, room);
    }));
    if (call.kind != CallKind::kAllGather &&
        call.kind != CallKind::kAllGatherRows) {
      return absl::OkStatus();
    }
    return coordinator_->RenewChannelOnException(
        [&] { return ShareRows(*coordinator_, group, call, context); });
  }

  void OnAbort(const LocalGroup& group, const absl::Status& cause) override {
    coordinator_->OnAbort(group, cause);
  }

 private:
  const std::shared_ptr<Coordinator> coordinator_;
};

}  // namespace

std::shared_ptr<LocalGroup> CreateGroupIn(
    std::shared_ptr<Coordinator> coordinator) {
  const Membership& membership = coordinator->membership();
  return std::make_shared<LocalGroup>(
      membership.LocalNames(),
      LocalGroup::Place{.first_rank = membership.first_rank(),
                        .global_size = membership.ranks(),
                        .may_spin = membership.may_spin()},
      std::make_unique<RemoteAgreement>(std::move(coordinator)));
}

CommunicatorSet CreateHostCommunicatorSet(
    const std::shared_ptr<Coordinator>& coordinator, bool deterministic,
    absl::Duration timeout) {
  return AssembleCommunicatorSet(
      CreateGroupIn(coordinator), timeout, [&](int rank) {
        return coordinator->transport().CreateBackend(*coordinator, rank,
                                                      deterministic);
      });
}

}  // namespace pardev::internal::distributed
