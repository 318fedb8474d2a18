#include "collectives/nccl/deadline.h"

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "collectives/local_group.h"
#include "gpu/waiting.h"

namespace pardev::internal::nccl {

Deadline Deadline::ForWork(std::shared_ptr<LocalGroup> group,
                           absl::Duration timeout, const Call& call) {
  // Nothing shows how far a kernel has got, so allow for a slow network.
  constexpr double kBytesPerSecond = 100e6;
  const double bytes = static_cast<double>(
      call.kind == CallKind::kAllGather ? call.total_rows * call.row_bytes
                                        : call.bytes);
  return {std::move(group), timeout, CallKindName(call.kind),
          cuda::kGrace + absl::Seconds(bytes / kBytesPerSecond)};
}

bool Deadline::IsAskedToStop() const {
  if (group_ == nullptr || !group_->aborted()) return false;
  const absl::Status cause = group_->status();
  // Another process has died, or its NCCL or GPU has failed. NCCL notices that
  // only over a network.
  const bool peer_is_lost =
      group_->others() != nullptr &&
      (absl::IsUnavailable(cause) || absl::IsInternal(cause));
  return peer_is_lost || absl::IsCancelled(cause) ||
         absl::IsDeadlineExceeded(cause);
}

void Deadline::NoteProgress(uint64_t signs_of_life) {
  if (std::exchange(signs_of_life_, signs_of_life) != signs_of_life) {
    since_asked_to_stop_ = Stopwatch();
  }
}

absl::Status Deadline::Check(absl::string_view label) {
  const absl::Duration waited = waited_.Elapsed();
  if (group_ != nullptr && group_->aborted() &&
      (!grace_ ||
       (IsAskedToStop() && since_asked_to_stop_.Elapsed() > *grace_))) {
    return group_->status();
  }
  if (waited <= timeout_) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat(
      activity_, " on ", label, " timed out in NCCL after ",
      absl::FormatDuration(timeout_),
      "; NCCL cannot tell which rank is missing: find the one that is held up "
      "or gone, or raise the timeout"));
}

}  // namespace pardev::internal::nccl
