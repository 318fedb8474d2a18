#include "pardev/collectives/nccl/deadline.h"

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "pardev/device_thread/notifier.h"

namespace pardev::internal::nccl {

absl::Status Deadline::Check(absl::string_view label) {
  const Clock::time_point now = Clock::now();
  if (!started_) started_ = now;
  if (group_ != nullptr && group_->aborted()) {
    absl::Status cause = group_->status();
    if (!agreed_) return cause;
    if (absl::IsCancelled(cause) || absl::IsDeadlineExceeded(cause)) {
      if (!asked_to_stop_) asked_to_stop_ = now;
      if (absl::FromChrono(now - *asked_to_stop_) > kGrace) return cause;
    }
  }
  if (absl::FromChrono(now - *started_) <= timeout_) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat(
      activity_, " on ", label, " timed out in NCCL after ",
      absl::FormatDuration(timeout_),
      "; NCCL cannot tell which rank is missing: find the one that is held up "
      "or gone, or raise the timeout"));
}

}  // namespace pardev::internal::nccl
