#include "collectives/backend.h"

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call.h"
#include "device_thread/errors.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

Shard CallContext::RowsOf(int global_rank) const {
  if (group_.others() != nullptr) return group_.gathered_rows()[global_rank];
  const Signature signature = SignatureOf(global_rank);
  return {signature.first_row, signature.rows()};
}

absl::Status CallContext::RunOnLeader(absl::FunctionRef<absl::Status()> work) {
  const uint64_t step = NextStep();
  if (rank_ != 0) {
    return group_.barrier().AwaitLeader(step) ? absl::OkStatus()
                                              : group_.status();
  }
  absl::Status status = CatchExceptions(work);
  if (!status.ok()) status = group_.Abort(status);
  group_.barrier().ReleaseFollowers(step, status.ok());
  return status;
}

}  // namespace pardev::internal
