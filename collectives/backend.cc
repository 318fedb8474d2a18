#include "collectives/backend.h"

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "device_thread/errors.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

Shard CallContext::RowsOf(int global_rank) const {
  if (group_.others() != nullptr) {
    const absl::Span<const int64_t> placement = DetailsOf(global_rank);
    return {placement[0], placement[1]};
  }
  const Signature signature = SignatureOf(global_rank);
  return {signature.first_row, signature.rows()};
}

absl::Span<const int64_t> CallContext::DetailsOf(int global_rank) const {
  if (group_.others() == nullptr) return SignatureOf(global_rank).details;
  const std::vector<int64_t>& all = group_.shared_details();
  const size_t width = all.size() / global_size();
  return {all.data() + (global_rank * width), width};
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
