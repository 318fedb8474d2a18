#include "collectives/backend.h"

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "collectives/rendezvous.h"
#include "device_thread/errors.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

Shard Meeting::RowsOf(int global_rank) const {
  if (group_.others() != nullptr) return group_.gathered_rows()[global_rank];
  const Signature signature = SignatureOf(global_rank);
  return {signature.first_row, signature.rows()};
}

absl::Status Meeting::Delegate(absl::FunctionRef<absl::Status()> work) {
  const uint64_t done = ((number_ << 2) + ++delegations_) << 1;
  if (rank_ != 0) {
    // After a failure there is no later work, so a later one means success.
    group_.departures().Wait([&] { return group_.delegated().load() >= done; },
                             absl::InfiniteDuration(), group_.may_spin());
    return group_.delegated().load() == done + 1 ? group_.status()
                                                 : absl::OkStatus();
  }
  absl::Status status = CatchExceptions(work);
  if (!status.ok()) status = group_.Abort(status);
  if (size() > 1) {
    group_.delegated().store(status.ok() ? done : done + 1);
    group_.departures().NotifyAll();
  }
  return status;
}

void Meeting::Adjourn() {
  Rendezvous& rendezvous = group_.rendezvous();
  rendezvous.Depart(rank_, number_);
  int next = 0;
  const auto all_departed = [&] {
    while (next < size() &&
           (next == rank_ || rendezvous.HasDeparted(next, number_))) {
      ++next;
    }
    return next == size();
  };
  if (all_departed()) {
    group_.departures().NotifyAll();
  } else {
    group_.departures().Wait(all_departed, absl::InfiniteDuration(),
                             group_.may_spin());
  }
}

}  // namespace pardev::internal
