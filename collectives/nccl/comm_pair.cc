#include "collectives/nccl/comm_pair.h"

#include <nccl.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/nccl/operation.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

absl::Status CommPair::Check(ncclResult_t result,
                             absl::string_view doing) const {
  if (result == ncclSuccess) return absl::OkStatus();
  return WithContext(nccl_.Check(result, doing), label_);
}

ncclResult_t CommPair::StateOf(ncclComm_t comm) const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = nccl_.get_async_error(comm, &state);
  return result == ncclSuccess ? state : result;
}

absl::Status CommPair::Settle(ncclComm_t comm, ncclResult_t result,
                              absl::string_view doing,
                              Interrupt interrupt) const {
  if (result != ncclSuccess && result != ncclInProgress) {
    return Check(result, doing);
  }
  Poller poller;
  while ((result = StateOf(comm)) == ncclInProgress) {
    PARDEV_RETURN_IF_ERROR(interrupt());
    poller.Pause();
  }
  return Check(result, doing);
}

absl::Status CommPair::Connect(const ncclUniqueId& id, int rank, int size,
                               Interrupt interrupt) {
  ncclConfig_t options = NCCL_CONFIG_INITIALIZER;
  options.blocking = 0;
  options.splitShare = 1;
  ncclResult_t result = nccl_.init_rank(&parent_, size, id, rank, &options);
  PARDEV_RETURN_IF_ERROR(Settle(parent_, result, "connecting", interrupt));
  options.blocking = 1;
  result = nccl_.split(parent_, /*color=*/0, rank, &child_, &options);
  return Settle(parent_, result, "connecting", interrupt);
}

absl::Status CommPair::Launch(absl::Span<const Operation> operations,
                              cudaStream_t stream, absl::string_view doing) {
  const auto interrupt = [&] {
    return aborting_.load() ? absl::CancelledError("NCCL was aborted")
                            : absl::OkStatus();
  };
  // In this order, either Abort waits for this call or this call sees it.
  launching_.store(true);
  const absl::Cleanup leave = [&] { launching_.store(false); };
  PARDEV_RETURN_IF_ERROR(interrupt());
  const ncclResult_t result = Issue(nccl_, operations, child_, stream);
  // NCCL_COMM_BLOCKING=0 makes the child non-blocking too.
  return result == ncclInProgress ? Settle(child_, result, doing, interrupt)
                                  : Check(result, doing);
}

// The child's own errors come from its calls. The rest are shared.
absl::Status CommPair::CheckHealth(absl::string_view doing) const {
  return Check(StateOf(parent_), doing);
}

// The parent's waits for what the two share, so the child's has little to do.
absl::Status CommPair::Finalize(Interrupt interrupt) {
  for (ncclComm_t comm : {parent_, child_}) {
    PARDEV_RETURN_IF_ERROR(
        Settle(comm, nccl_.finalize(comm), "shutting down", interrupt));
  }
  return absl::OkStatus();
}

// The parent goes first in these two. The child's end may wait for a peer's
// proxy thread, which runs until the parents have closed their sockets.
void CommPair::Destroy() {
  nccl_.destroy(std::exchange(parent_, nullptr));
  nccl_.destroy(std::exchange(child_, nullptr));
}

void CommPair::Abort() {
  aborting_.store(true);
  if (parent_ != nullptr) nccl_.abort(std::exchange(parent_, nullptr));
  PollUntil([&] { return !launching_.load(); });
  if (child_ != nullptr) nccl_.abort(std::exchange(child_, nullptr));
}

}  // namespace pardev::internal::nccl
