#include "collectives/distributed/remote_agreement.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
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

// Fills in the group's shared details.
absl::Status ShareDetails(Coordinator& coordinator, LocalGroup& group,
                          const Call& call, const CallContext& context) {
  const Membership& membership = coordinator.membership();
  const size_t width = HasDetails(call.kind) ? call.details.size() : 3;
  std::vector<int64_t>& all = group.shared_details();
  all.resize(membership.ranks() * width);
  for (int rank = 0; rank < context.size(); ++rank) {
    const Signature own = context.SignatureOf(rank);
    const int64_t placement[] = {own.first_row, own.rows(), own.total_rows};
    std::copy_n(HasDetails(call.kind) ? own.details.data() : placement, width,
                all.data() + ((membership.first_rank() + rank) * width));
  }
  std::vector<int> parts(membership.processes());
  for (int process = 0; process < membership.processes(); ++process) {
    parts[process] = membership.RanksOf(process) * width * sizeof(int64_t);
  }
  return coordinator.transport().AllGather(coordinator, BytesOf(all), parts);
}

absl::Status CheckSharedRows(const Membership& membership, LocalGroup& group,
                             const Call& call, const CallContext& context) {
  if (call.kind == CallKind::kList || call.kind == CallKind::kSplit)
    return absl::OkStatus();
  const auto is_count = [](int64_t rows) {
    return rows >= 0 && rows <= kMaxElements;
  };
  bool is_sound = std::ranges::all_of(group.shared_details(), is_count);
  for (int rank = 0; call.shape.empty() && rank < membership.ranks(); ++rank) {
    is_sound = is_sound && context.RowsOf(rank).size == 1;
  }
  if (!is_sound) {
    return absl::DataLossError(
        absl::StrCat("the row counts for ", call.ToString(), " are damaged"));
  }
  std::vector<Shape> shapes(membership.ranks(),
                            Shape(call.shape.begin(), call.shape.end()));
  return CheckRows(membership.rank_table(), [&](int rank) {
    Signature signature = call;
    signature.details = context.DetailsOf(rank);
    if (Gathers(call.kind)) {
      if (!call.shape.empty()) shapes[rank][0] = signature.details[1];
      signature.shape = shapes[rank];
      signature.first_row = signature.details[0];
      signature.total_rows = signature.details[2];
    }
    return signature;
  });
}

absl::StatusOr<std::vector<CommunicatorSet>> SplitAcrossProcesses(
    Coordinator& coordinator, absl::Span<const std::vector<int>> groups,
    absl::Duration timeout) {
  const Membership& whole = coordinator.membership();
  // Groups that share no process are connected in one step.
  std::vector<size_t> free_from(whole.processes());
  std::vector<std::optional<size_t>> own_group_in_step;
  for (size_t i = 0; i < groups.size(); ++i) {
    PARDEV_ASSIGN_OR_RETURN(const std::vector<int> processes,
                            whole.ProcessesOf(groups[i]));
    if (processes.size() == 1) continue;
    size_t step = 0;
    for (const int process : processes)
      step = std::max(step, free_from[process]);
    if (step == own_group_in_step.size()) own_group_in_step.emplace_back();
    for (const int process : processes) {
      free_from[process] = step + 1;
      if (process == whole.index()) own_group_in_step[step] = i;
    }
  }
  std::vector<CommunicatorSet> sets(groups.size());
  for (const std::optional<size_t> own : own_group_in_step) {
    std::optional<Membership> members;
    if (own) members.emplace(whole, groups[*own]);
    PARDEV_ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport,
        coordinator.transport().Branch(coordinator, own ? &*members : nullptr, whole.backend()));
    if (!own) continue;
    sets[*own] = CreateLastingCommunicatorSet(
        std::make_shared<Coordinator>(std::move(transport),
                                      *std::move(members)),
        timeout);
  }
  return sets;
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
    if (IsSameOnAllRanks(call.kind)) return absl::OkStatus();
    return coordinator_->RenewChannelOnException([&] {
      PARDEV_RETURN_IF_ERROR(ShareDetails(*coordinator_, group, call, context));
      return CheckSharedRows(coordinator_->membership(), group, call, context);
    });
  }

  absl::StatusOr<std::vector<CommunicatorSet>> Split(
      absl::Span<const std::vector<int>> groups,
      absl::Duration timeout) override {
    return coordinator_->RenewChannelOnException(
        [&] { return SplitAcrossProcesses(*coordinator_, groups, timeout); });
  }

  absl::Status Post(Transfers transfers) override {
    return coordinator_->Post(transfers);
  }
  bool WaitFor(const PendingTransfer& transfer,
               absl::Duration duration) override {
    return coordinator_->WaitFor(transfer, duration);
  }
  absl::Status Finish(Transfers transfers) override {
    return coordinator_->Finish(transfers);
  }
  void DriveTransfers(const std::stop_token& stop) override {
    coordinator_->DriveTransfers(stop);
  }
  bool is_waiting() const override { return coordinator_->is_waiting(); }
  void Poll() override { coordinator_->Poll(); }
  void set_timeout(absl::Duration timeout) override {
    coordinator_->set_timeout(timeout);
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
    const std::shared_ptr<Coordinator>& coordinator, absl::Duration timeout) {
  return AssembleCommunicatorSet(
      CreateGroupIn(coordinator), timeout, [&](int rank) {
        return coordinator->transport().CreateBackend(*coordinator, rank);
      });
}

CommunicatorSet CreateLastingCommunicatorSet(
    const std::shared_ptr<Coordinator>& coordinator, absl::Duration timeout) {
  CommunicatorSet comms = CreateHostCommunicatorSet(coordinator, timeout);
  coordinator->Begin(1, "", timeout);
  coordinator->Bind(comms.group, 0);
  return comms;
}

}  // namespace pardev::internal::distributed
