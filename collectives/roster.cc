#include "collectives/roster.h"

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "collectives/call.h"

namespace pardev::internal {

std::string RankLabel(int rank, const std::string& name) {
  if (name.empty()) return absl::StrCat("rank ", rank);
  return absl::StrCat("rank ", rank, " (", name, ")");
}

Roster::Roster(std::vector<std::string> names, int first_rank)
    : names_(std::move(names)),
      members_(names_.size()),
      first_rank_(first_rank) {}

std::string Roster::Labels(absl::FunctionRef<bool(int rank)> selected) const {
  std::string text;
  for (int rank = 0; rank < size(); ++rank) {
    if (selected(rank)) {
      absl::StrAppend(&text, text.empty() ? "" : ", ", Label(rank));
    }
  }
  return text;
}

uint64_t Roster::CallsEntered() const {
  uint64_t calls = 0;
  for (const Member& member : members_) {
    calls += member.last_call.load(std::memory_order_relaxed) >> 8;
  }
  return calls;
}

std::string Roster::LastCalls() const {
  std::string text;
  for (int rank = 0; rank < size(); ++rank) {
    const uint64_t last =
        members_[rank].last_call.load(std::memory_order_relaxed);
    absl::StrAppend(&text, rank == 0 ? "" : ", ", "rank ", first_rank_ + rank);
    if (last == 0) {
      absl::StrAppend(&text, " has entered no call");
    } else {
      absl::StrAppend(&text, " last entered ",
                      CallKindName(static_cast<CallKind>(last & 0xFF)),
                      " (its call ", last >> 8, ")");
    }
  }
  return text;
}

}  // namespace pardev::internal
