#ifndef PARDEV_COLLECTIVES_NCCL_LINK_H_
#define PARDEV_COLLECTIVES_NCCL_LINK_H_

#include <nccl.h>

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/ledger.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/turn.h"
#include "device_thread/fork_guard.h"
#include "device_thread/notifier.h"
#include "gpu/stream.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev::internal::nccl {

// One rank's non-blocking NCCL communicator, and the one thread that creates,
// uses, aborts and destroys it. That thread also reviews the rank's account in
// the ledger, and aborts once the ledger has failed. Since no caller is ever
// inside NCCL, a deadline holds even where NCCL blocks.
//
// One thread at a time may call a link.
class Link {
 public:
  struct Config {
    const Library* library;
    ncclUniqueId id;
    int rank;
    int size;
    int gpu;
    std::shared_ptr<Ledger> ledger;
    int account;
    // Kept between 2 and 10 seconds, it bounds each step of the teardown.
    absl::Duration timeout;
    // Null if some ranks are in other processes.
    std::shared_ptr<Turn> turn = nullptr;
  };

  // Starts to connect, which ends with one small all-reduce, since NCCL sets up
  // its transports only then. Does not block.
  static absl::StatusOr<std::unique_ptr<Link>> Create(const Config& config);

  // Shuts down, and waits for that. A thread stuck in NCCL is left behind.
  ~Link();

  // After an error from `deadline`, the link goes on connecting.
  absl::Status AwaitConnection(Deadline deadline);

  // Has the operations enqueued on `stream` as one group, within an open entry
  // of the ledger. The stream is lent to NCCL until AwaitEnqueued.
  void Submit(absl::Span<const Operation> operations, cuda::Stream& stream);

  // An error has failed the ledger, and NCCL will enqueue nothing more.
  absl::Status AwaitEnqueued(Deadline deadline);

  // The two together, unless there are no operations.
  absl::Status Enqueue(absl::Span<const Operation> operations,
                       cuda::Stream& stream, const Deadline& deadline) {
    if (operations.empty()) return absl::OkStatus();
    Submit(operations, stream);
    return AwaitEnqueued(deadline);
  }

  // Blocks until NCCL has been aborted, after the ledger has failed, and then
  // until `stream` is idle.
  void AwaitAbort(cuda::Stream& stream);

  // Waits for the unfinished work, then starts the teardown. The ranks of one
  // process all do this before any is destroyed.
  void ShutDown();

 private:
  class Owner;

  Link(std::shared_ptr<Owner> owner, std::unique_ptr<DeviceThread> thread);

  ForkGuard fork_guard_;
  std::shared_ptr<Owner> owner_;
  std::unique_ptr<DeviceThread> thread_;
  cuda::Stream* borrowed_ = nullptr;
  Clock::time_point closed_at_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_LINK_H_
