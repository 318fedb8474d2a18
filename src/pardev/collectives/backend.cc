#include "pardev/collectives/backend.h"

#include "absl/time/time.h"
#include "pardev/collectives/rendezvous.h"

namespace pardev::internal {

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
