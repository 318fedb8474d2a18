// The check that ranks made the same call, shared by every back end.

#ifndef PARDEV_COLLECTIVES_AGREEMENT_H_
#define PARDEV_COLLECTIVES_AGREEMENT_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/rank_table.h"

namespace pardev::internal {

// INVALID_ARGUMENT, naming two ranks and their calls, unless the signatures of
// all ranks make one collective. Every rank gets the same answer.
absl::Status CheckAgreement(
    const RankTable& rank_table,
    absl::FunctionRef<Signature(int rank)> signature_of);

// The two parts of that check: whether two ranks made the same call, and then
// whether the ranks agree on how many rows each gives and gets.
absl::Status CheckSameCall(const RankTable& rank_table, int rank_a,
                           const Signature& a, int rank_b, const Signature& b);
absl::Status CheckRows(const RankTable& rank_table,
                       absl::FunctionRef<Signature(int rank)> signature_of);

// The same for a send and the receive that it meets.
absl::Status CheckTransfer(const RankTable& rank_table, int sender,
                           const Signature& send, const Signature& receive);

// `waiter` is in `call`, and `exited_rank` will make no more calls.
absl::Status PeerExitedError(const RankTable& rank_table, int waiter,
                             const Signature& call, int exited_rank);

// `waiter` is in the transfer `call`, whose `peer` waits for it in turn.
absl::Status DeadlockError(const RankTable& rank_table, int waiter,
                           const Signature& call, int peer);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_AGREEMENT_H_
