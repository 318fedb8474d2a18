#ifndef PARDEV_COLLECTIVES_NCCL_TURN_H_
#define PARDEV_COLLECTIVES_NCCL_TURN_H_

#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/nccl/ledger.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {

// A communicator's right to launch on its GPUs, all of which are in this
// process. NCCL can deadlock unless communicators that share GPUs run in one
// order on them all, so they launch one at a time, in the order of asking, and
// each one's kernels wait for the last one's. Thread-safe.
class Turn {
 public:
  // The communicator keeps its place in line while any rank has a claim. So all
  // ranks of a call must have made theirs before one is dropped.
  class Claim {
   public:
    explicit Claim(Turn& turn);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    // Blocks until it is the communicator's turn, its ledger fails or
    // `interrupt` gives an error.
    absl::Status Await(absl::FunctionRef<absl::Status()> interrupt) const;

    // After that, around the work on each stream: makes it wait for the last
    // NCCL work on its GPU, and makes the next wait for `end`.
    absl::Status Follow(cuda::Stream& stream) const;
    void Lead(const cuda::Stream& stream, cuda::Mark end) const;

   private:
    Turn& turn_;
  };

  // Once `ledger` has failed, nobody waits for this communicator any more.
  Turn(std::vector<int> gpus, std::shared_ptr<const Ledger> ledger)
      : gpus_(std::move(gpus)), ledger_(std::move(ledger)) {}

 private:
  bool HasCome() const;

  const std::vector<int> gpus_;
  const std::shared_ptr<const Ledger> ledger_;
  int claims_ = 0;  // Guarded by the line's mutex.
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_TURN_H_
