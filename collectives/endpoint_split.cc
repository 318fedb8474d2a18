// How an Endpoint makes new groups of its group's ranks.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/communicator_set.h"
#include "collectives/endpoint.h"
#include "collectives/remote_peers.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// The ranks with each color, in their new order.
std::vector<std::vector<int>> GroupsOf(const CallContext& context) {
  std::map<int64_t, std::vector<int>> by_color;
  for (int rank = 0; rank < context.global_size(); ++rank) {
    const int64_t color = context.DetailsOf(rank)[0];
    if (color >= 0) by_color[color].push_back(rank);
  }
  std::vector<std::vector<int>> groups;
  for (auto& [color, ranks] : by_color) {
    std::ranges::stable_sort(
        ranks, {}, [&](int rank) { return context.DetailsOf(rank)[1]; });
    groups.push_back(std::move(ranks));
  }
  return groups;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> Endpoint::Split(int color,
                                                              int key) {
  const int64_t details[] = {color, key};
  Call call = {{.kind = CallKind::kSplit, .details = details}};
  PARDEV_RETURN_IF_ERROR(Collective(call));
  return std::move(group_->split_results()[rank_]);
}

// On the first rank, for all of this process.
absl::Status Endpoint::CreateSubgroups(const CallContext& context) {
  const std::vector<std::vector<int>> groups = GroupsOf(context);
  std::vector<CommunicatorSet> sets(groups.size());
  if (RemotePeers* const others = group_->others()) {
    PARDEV_ASSIGN_OR_RETURN(sets, others->Split(groups, timeout_));
  }
  group_->split_results().resize(group_->size());
  for (size_t i = 0; i < groups.size(); ++i) {
    std::vector<int> local_ranks;
    std::vector<std::string> names;
    for (const int rank : groups[i]) {
      const int local = rank - group_->first_rank();
      if (local < 0 || local >= group_->size()) continue;
      local_ranks.push_back(local);
      names.push_back(group_->rank_table().NameInSubgroup(local));
    }
    if (local_ranks.empty()) continue;
    CommunicatorSet& set = sets[i];
    if (set.group == nullptr) {
      set = CreateSharedMemoryCommunicatorSet(std::move(names), timeout_);
    }
    set.group->RelateTo(*group_);
    for (size_t j = 0; j < local_ranks.size(); ++j) {
      group_->split_results()[local_ranks[j]] = std::move(set.communicators[j]);
    }
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
