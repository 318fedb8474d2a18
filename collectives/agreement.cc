#include "collectives/agreement.h"

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/rank_table.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// What the two differ in, or "" if they agree.
absl::string_view DataDifference(const Signature& a, const Signature& b) {
  if (a.dtype != b.dtype) return "dtype";
  const bool rows_may_differ =
      !IsSameOnAllRanks(a.kind) && a.kind != CallKind::kList;
  const size_t first = rows_may_differ && !a.shape.empty() ? 1 : 0;
  if (a.shape.size() != b.shape.size() ||
      a.shape.subspan(first) != b.shape.subspan(first)) {
    return "shape";
  }
  return "";
}

absl::string_view Difference(const Signature& a, const Signature& b) {
  if (a.kind != b.kind) return "collective";
  if (a.reduction != b.reduction) return "reduction";
  if (a.peer != b.peer) return "root";
  if (a.kind == CallKind::kList && a.rows() != b.rows()) return "length";
  return DataDifference(a, b);
}

absl::Status Disagreement(const RankTable& rank_table, absl::string_view what,
                          int rank_a, const Signature& a, int rank_b,
                          const Signature& b) {
  return absl::InvalidArgumentError(absl::StrCat(
      "the ranks disagree on the ", what, ": ", rank_table.Label(rank_a),
      " called ", a.ToString(), ", but ", rank_table.Label(rank_b), " called ",
      b.ToString(), "; make matching calls, in the same order, on every rank"));
}

// Each rank sized its output from its own idea of everyone's rows.
absl::Status CheckGatheredRows(
    const RankTable& rank_table,
    absl::FunctionRef<Signature(int rank)> signature_of) {
  int64_t total_rows = 0;
  for (int rank = 0; rank < rank_table.size(); ++rank) {
    total_rows += signature_of(rank).rows();
  }
  int64_t first_row = 0;
  for (int rank = 0; rank < rank_table.size(); ++rank) {
    const Signature signature = signature_of(rank);
    if (signature.first_row != first_row ||
        signature.total_rows != total_rows) {
      int other = 0;
      while (other + 1 < rank_table.size() &&
             signature_of(other).rows() == signature.rows()) {
        ++other;
      }
      return absl::InvalidArgumentError(absl::StrCat(
          "the ranks disagree on the rows: ", rank_table.Label(rank),
          " called ", signature.ToString(), " and expects to start at row ",
          signature.first_row, " of ", signature.total_rows,
          ", but it starts at row ", first_row, " of ", total_rows, " (",
          rank_table.Label(other), " called ", signature_of(other).ToString(),
          "); pass the result of AllGatherRows as `rows`"));
    }
    first_row += signature.rows();
  }
  return absl::OkStatus();
}

absl::Status CheckExchangedRows(
    const RankTable& rank_table,
    absl::FunctionRef<Signature(int rank)> signature_of) {
  const int size = rank_table.size();
  std::vector<absl::Span<const int64_t>> offsets(size);
  for (int rank = 0; rank < size; ++rank) {
    offsets[rank] = signature_of(rank).details;
    // NCCL's own groups share none, and compare each block as it is sent.
    if (offsets[rank].empty()) return absl::OkStatus();
  }
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      const int64_t sent = offsets[from][to + 1] - offsets[from][to];
      const int64_t* const place = &offsets[to][size + 1 + from];
      if (sent == place[1] - place[0]) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          "the ranks disagree on the rows: in all_to_all_uneven, ",
          rank_table.Label(from), " sends ", sent, " to ", rank_table.Label(to),
          ", which expects ", place[1] - place[0],
          "; pass the result of AllToAllRows as `receive_rows`"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSameCall(const RankTable& rank_table, int rank_a,
                           const Signature& a, int rank_b, const Signature& b) {
  const absl::string_view what = Difference(a, b);
  if (what.empty()) return absl::OkStatus();
  return Disagreement(rank_table, what, rank_a, a, rank_b, b);
}

absl::Status CheckRows(const RankTable& rank_table,
                       absl::FunctionRef<Signature(int rank)> signature_of) {
  const CallKind kind = signature_of(0).kind;
  if (Gathers(kind)) return CheckGatheredRows(rank_table, signature_of);
  return kind == CallKind::kAllToAllUneven
             ? CheckExchangedRows(rank_table, signature_of)
             : absl::OkStatus();
}

absl::Status CheckAgreement(
    const RankTable& rank_table,
    absl::FunctionRef<Signature(int rank)> signature_of) {
  const Signature first = signature_of(0);
  for (int rank = 1; rank < rank_table.size(); ++rank) {
    PARDEV_RETURN_IF_ERROR(
        CheckSameCall(rank_table, 0, first, rank, signature_of(rank)));
  }
  return CheckRows(rank_table, signature_of);
}

absl::Status CheckTransfer(const RankTable& rank_table, int sender,
                           const Signature& send, const Signature& receive) {
  const absl::string_view what = DataDifference(send, receive);
  if (what.empty()) return absl::OkStatus();
  return Disagreement(rank_table, what, sender, send, send.peer, receive);
}

absl::Status PeerExitedError(const RankTable& rank_table, int waiter,
                             const Signature& call, int exited_rank) {
  return absl::FailedPreconditionError(absl::StrCat(
      rank_table.Label(waiter), " called ", call.ToString(), ", but ",
      rank_table.Label(exited_rank),
      " returned without joining it; make the call on every rank"));
}

absl::Status DeadlockError(const RankTable& rank_table, int waiter,
                           const Signature& call, int peer) {
  return absl::InvalidArgumentError(absl::StrCat(
      "deadlock: ", rank_table.Label(waiter), " waits in ", call.ToString(),
      " for ", rank_table.Label(peer),
      ", whose own transfer waits for it in turn; use SendReceive for an "
      "exchange or a ring"));
}

}  // namespace pardev::internal
