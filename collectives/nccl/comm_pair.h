#ifndef PARDEV_COLLECTIVES_NCCL_COMM_PAIR_H_
#define PARDEV_COLLECTIVES_NCCL_COMM_PAIR_H_

#include <nccl.h>

#include <atomic>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/operation.h"

namespace pardev::internal::nccl {

// One rank's two NCCL communicators. A non-blocking one can be aborted while it
// connects, but NCCL starts a thread for each of its calls. A blocking one is
// fast, but may be aborted only while no thread is inside it. So the parent is
// non-blocking, and data goes through a blocking child that shares its
// resources. Aborting the parent also ends the child's kernels and calls.
//
// One thread owns the pair, and calls everything but Launch.
class CommPair {
 public:
  // Polled during a wait, which its error ends.
  using Interrupt = absl::FunctionRef<absl::Status()>;

  // `label` names the rank in errors, and must outlive this.
  CommPair(const Library& library, absl::string_view label)
      : nccl_(library), label_(label) {}

  // On the current GPU. Blocks until all ranks have come.
  absl::Status Connect(const ncclUniqueId& id, int rank, int size,
                       Interrupt interrupt);

  // Enqueues the operations as one group. Any thread, but one at a time. Blocks
  // if NCCL has more to connect for them.
  absl::Status Launch(absl::Span<const Operation> operations,
                      cudaStream_t stream, absl::string_view doing);

  // An error that NCCL has met in the background. Makes no call to CUDA.
  absl::Status CheckHealth(absl::string_view doing) const;

  // Either these two end the pair, once its work has ended,
  absl::Status Finalize(Interrupt interrupt);
  void Destroy();

  // or this, at any point. NCCL tells the kernels to end before it makes a call
  // to CUDA. Blocks until no Launch is under way, and NCCL has freed its
  // memory.
  void Abort();

 private:
  absl::Status Check(ncclResult_t result, absl::string_view doing) const;
  ncclResult_t StateOf(ncclComm_t comm) const;
  // Polls until the call that gave `result` is no longer in progress.
  absl::Status Settle(ncclComm_t comm, ncclResult_t result,
                      absl::string_view doing, Interrupt interrupt) const;

  const Library& nccl_;
  const absl::string_view label_;
  ncclComm_t parent_ = nullptr;
  ncclComm_t child_ = nullptr;  // A thread of NCCL's sets it, during the split.
  std::atomic<bool> launching_ = false;
  std::atomic<bool> aborting_ = false;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_COMM_PAIR_H_
