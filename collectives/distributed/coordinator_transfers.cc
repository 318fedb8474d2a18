// Coordinator's sends and receives.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stop_token>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/pending_transfer.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "device_thread/stopwatch.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

// How long a transfer waits before it looks for a cycle.
constexpr absl::Duration kProbeDelay = absl::Milliseconds(20);

bool IsDone(const PendingTransfer* transfer) {
  return transfer->state == PendingTransfer::State::kDone;
}

bool IsMatched(const PendingTransfer* transfer) {
  return transfer->state >= PendingTransfer::State::kMatched;
}

int PeerOf(const PendingTransfer& transfer) {
  return IsMatched(&transfer) ? transfer.peer : transfer.call->peer;
}

}  // namespace

absl::Status Coordinator::Post(Transfers transfers) {
  const Lock lock = transport_->Acquire();
  PARDEV_RETURN_IF_ERROR(CatchUp());
  for (PendingTransfer* transfer : transfers) {
    const absl::Status status = matcher_.Post(*transfer, votes_);
    if (!status.ok()) return Record(round_, status);
  }
  ReviewTransfers();
  return absl::OkStatus();
}

bool Coordinator::WaitFor(const PendingTransfer& transfer,
                          absl::Duration duration) {
  Lock lock = transport_->Acquire();
  const auto decided = [&] {
    return IsDone(&transfer) || CurrentFailure() != nullptr;
  };
  if (!CheckOpen().ok()) return true;
  Stopwatch stopwatch;
  const auto check = [&](absl::Duration) {
    PARDEV_RETURN_IF_ERROR(CheckPeerOf(transfer));
    return stopwatch.Elapsed() < duration ? absl::OkStatus()
                                          : absl::DeadlineExceededError("");
  };
  uint64_t steps = 0;
  const auto has_news = [&] { return decided() || matcher_.steps() != steps; };
  do {
    steps = matcher_.steps();
  } while (Await(lock, membership_.may_spin(), has_news, check).ok() &&
           !decided() && stopwatch.Elapsed() < duration);
  return decided();
}

absl::Status Coordinator::Finish(Transfers transfers) {
  Lock lock = transport_->Acquire();
  const absl::Cleanup withdraw = [&] {
    for (PendingTransfer* transfer : transfers) matcher_.Withdraw(*transfer);
  };
  while (!std::ranges::all_of(transfers, IsDone)) {
    PARDEV_RETURN_IF_ERROR(CheckOpen());
    const uint64_t steps = matcher_.steps();
    std::optional<absl::Duration> failed_at;
    std::optional<absl::Duration> asked_at;
    PARDEV_RETURN_IF_ERROR(AwaitWithDeadline(
        lock, [&] { return matcher_.steps() != steps; },
        [&](absl::Duration elapsed) {
          return CheckTransfers(transfers, elapsed, failed_at, asked_at);
        }));
  }
  return absl::OkStatus();
}

void Coordinator::DriveTransfers(const std::stop_token& stop) {
  Lock lock = transport_->Acquire();
  const auto is_needed = [&] {
    return matcher_.has_transfers() && CurrentFailure() == nullptr &&
           !stop.stop_requested();
  };
  while (is_needed()) {
    if (is_waiting()) {
      lock.unlock();
      absl::SleepFor(kPollInterval);
      lock.lock();
      continue;
    }
    const uint64_t steps = matcher_.steps();
    const auto has_news = [&] {
      return matcher_.steps() != steps || !is_needed() || is_waiting();
    };
    // An error has failed the round.
    if (!CheckOpen().ok() ||
        !Await(lock, membership_.may_spin() && matcher_.is_moving(), has_news,
               [](absl::Duration) { return absl::OkStatus(); })
             .ok()) {
      return;
    }
  }
}

// Only its own peer's death ends a transfer. Another process may just have
// finished, with no word.
absl::Status Coordinator::CheckPeerOf(const PendingTransfer& transfer) {
  absl::Status status;
  if (const int peer = PeerOf(transfer); peer == kAnySource) {
    status = CheckNoDeath(kNoLimit, kNoLimit);
  } else {
    const int process = membership_.ProcessOf(peer);
    const PeerState state = transport_->StateOf(process);
    if (state == PeerState::kDead ||
        (state == PeerState::kClosed && !IsMatched(&transfer) &&
         CurrentFailure() == nullptr)) {
      status = AbsenceError(process);
    }
  }
  return status.ok()
             ? status
             : Record(round_, status, kNoLimit, absl::IsUnavailable(status));
}

absl::Status Coordinator::CheckTransfers(
    Transfers transfers, absl::Duration elapsed,
    std::optional<absl::Duration>& failed_at,
    std::optional<absl::Duration>& asked_at) {
  const PendingTransfer* slowest = nullptr;
  for (const PendingTransfer* transfer : transfers) {
    if (IsDone(transfer)) continue;
    PARDEV_RETURN_IF_ERROR(CheckPeerOf(*transfer));
    if (slowest == nullptr || !IsMatched(transfer)) slowest = transfer;
  }
  if (slowest == nullptr) return absl::OkStatus();
  if (const Failure* failure = CurrentFailure()) {
    // After a death, the peer may have withdrawn its side already.
    if (!IsMatched(slowest) ||
        (failure->peer_suspected && absl::IsUnavailable(failure->cause))) {
      return failure->cause;
    }
    if (!failed_at) failed_at = elapsed;
    if (elapsed - *failed_at <= kGrace) return absl::OkStatus();
    return Record(round_, failure->cause, kNoLimit, /*peer_suspected=*/true);
  }
  // In shared memory, nothing of a process that has closed is still on its way.
  if (IsMatched(slowest) && elapsed > kGrace &&
      transport_->kind() == BackendKind::kSharedMemory) {
    const int process = membership_.ProcessOf(slowest->peer);
    if (transport_->StateOf(process) == PeerState::kClosed)
      return Record(round_, AbsenceError(process));
  }
  if (slowest->blocking && !IsMatched(slowest) && elapsed > kProbeDelay)
    matcher_.Probe(slowest->rank);
  if (elapsed <= timeout_) return absl::OkStatus();
  // The peer may be waiting in turn, for a process that is stopped.
  if (!asked_at) {
    transfer_probe_.emplace(membership_, *transport_, round_, /*number=*/0);
    asked_at = elapsed;
  }
  const bool all_answered = transfer_probe_->all_answered();
  if (!all_answered && elapsed - *asked_at <= kGrace) return absl::OkStatus();
  const int peer = PeerOf(*slowest);
  return Record(round_,
                absl::DeadlineExceededError(absl::StrCat(
                    slowest->call->ToString(), " timed out after ",
                    absl::FormatDuration(timeout_), " waiting for ",
                    peer == kAnySource ? "a sender"
                                       : membership_.rank_table().Label(peer),
                    all_answered ? "" : "; there is no answer from ",
                    ListFirstFew(transfer_probe_->Silent()),
                    "; find what holds that rank up, or raise the timeout")),
                kNoLimit, /*peer_suspected=*/true);
}

}  // namespace pardev::internal::distributed
