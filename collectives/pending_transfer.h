#ifndef PARDEV_COLLECTIVES_PENDING_TRANSFER_H_
#define PARDEV_COLLECTIVES_PENDING_TRANSFER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "pardev/collectives/communicator.h"

namespace pardev::internal {

// A send or a receive of a rank of this process. Once posted, it must stay
// until it is done or has been withdrawn.
struct PendingTransfer {
  enum class State : uint8_t { kIdle, kPosted, kMatched, kDone };

  // Those of the two whose call is not null.
  static absl::InlinedVector<PendingTransfer*, 2> WithCalls(
      PendingTransfer& first, PendingTransfer& second) {
    if (first.call == nullptr) return {&second};
    if (second.call == nullptr) return {&first};
    return {&first, &second};
  }

  bool sends() const { return call->kind == CallKind::kSend; }

  // Whether this receive takes a send from `sender` with `tag`.
  bool Takes(int sender, int tag) const {
    return (call->peer == sender || call->peer == kAnySource) &&
           call->tag == tag;
  }

  const Call* call;
  int rank;  // Local.
  // The rank does nothing else until it is done, on any thread.
  bool blocking;
  // Between processes: is done once matched, and the back end moves the data.
  bool only_matches = false;
  // Once matched: the other end's rank, and its transfer if among threads.
  int peer = 0;
  PendingTransfer* counterpart = nullptr;
  std::atomic<State> state = State::kIdle;
};

// Matching looks through the `unmatched` transfers, so their number has a
// limit.
inline absl::Status CheckRoomForTransfer(size_t unmatched) {
  constexpr size_t kLimit = 8192;
  if (unmatched < kLimit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(kLimit,
                   " sends and receives are unmatched, which is the limit; "
                   "wait for some before starting more"));
}

// A send or a receive, or one of each that progress together.
using Transfers = absl::Span<PendingTransfer* const>;

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_PENDING_TRANSFER_H_
