#include "collectives/rank_table.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "collectives/call.h"
#include "device_thread/errors.h"

namespace pardev::internal {

std::string RankLabel(int rank, const std::string& name) {
  if (name.empty()) return absl::StrCat("rank ", rank);
  return absl::StrCat("rank ", rank, " (", name, ")");
}

RankTable::RankTable(std::vector<std::string> names, int first_rank)
    : names_(std::move(names)),
      members_(names_.size()),
      first_rank_(first_rank) {}

std::string RankTable::NameInSubgroup(int rank) const {
  return absl::StrCat("rank ", first_rank_ + rank, " before the split",
                      names_[rank].empty() ? "" : ", ", names_[rank]);
}

std::string RankTable::Labels(
    absl::FunctionRef<bool(int rank)> selected) const {
  std::vector<std::string> labels;
  for (int rank = 0; rank < size(); ++rank) {
    if (selected(rank)) labels.push_back(Label(rank));
  }
  return ListFirstFew(labels);
}

uint64_t RankTable::CallsEntered() const {
  uint64_t calls = 0;
  for (const Member& member : members_) {
    calls += member.last_call.load(std::memory_order_relaxed) >> 8;
  }
  return calls;
}

std::string RankTable::LastCalls(uint64_t round) const {
  constexpr int kMostInRankOrder = 8;
  std::vector<std::pair<uint64_t, int>> ranks;  // A last_call within the round.
  for (int rank = 0; rank < size(); ++rank) {
    const Member& member = members_[rank];
    const bool has_begun = member.round.load() == round;
    const uint64_t before = member.calls_before.load();
    ranks.emplace_back(has_begun ? member.last_call.load() - (before << 8) : 0,
                       rank);
  }
  if (size() > kMostInRankOrder) std::ranges::sort(ranks);
  std::vector<std::string> items;
  for (const auto& [last, rank] : ranks) {
    std::string& text =
        items.emplace_back(absl::StrCat("rank ", first_rank_ + rank));
    if (last >> 8 == 0) {
      absl::StrAppend(&text, " has entered no call");
    } else {
      absl::StrAppend(&text, " last entered ",
                      CallKindName(static_cast<CallKind>(last & 0xFF)),
                      " (its call ", last >> 8, ")");
    }
  }
  return ListFirstFew(items);
}

}  // namespace pardev::internal
