// The check that ranks made the same call, shared by every back end.

#ifndef PARDEV_COLLECTIVES_AGREEMENT_H_
#define PARDEV_COLLECTIVES_AGREEMENT_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "pardev/collectives/call.h"
#include "pardev/collectives/roster.h"

namespace pardev::internal {

// INVALID_ARGUMENT, naming two ranks and their calls, unless the signatures of
// all ranks make one collective. Every rank gets the same answer.
absl::Status CheckAgreement(
    const Roster& roster, absl::FunctionRef<Signature(int rank)> signature_of);

// The same for a send and the receive that it meets.
absl::Status CheckTransfer(const Roster& roster, const Signature& send,
                           const Signature& receive);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_AGREEMENT_H_
