// How a parallel device gets communicator sets whose data NCCL moves.

#ifndef PARDEV_COLLECTIVES_NCCL_NCCL_FACTORY_H_
#define PARDEV_COLLECTIVES_NCCL_NCCL_FACTORY_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "pardev/collectives/nccl_communicator.h"

namespace pardev::internal {
namespace distributed {
class Coordinator;
}  // namespace distributed

// Which reductions are left to NCCL. For the rest it moves the bytes, and our
// kernel combines them in rank order.
enum class NcclArithmetic : uint8_t {
  kWithinRules,  // Those that meet the rules in reduction.h.
  kRankOrder,    // Only those whose result no order can change.
  kNative,       // All that NCCL has.
};

// Loads NCCL on first use. OK, or one line that says why it cannot be used.
absl::Status CheckNcclLoads();

// Makes one communicator set after another for the same GPUs. One thread at a
// time.
//
// NCCL connects at the first call that moves data. A call enqueues on the
// calling thread's stream, and other threads watch that work; see Connection.
// If it fails later, the stream gets a sticky error and the communicator set's
// group is aborted.
//
// Any thread may destroy the factory and its sets, in any order. The last to go
// blocks until enqueued work has ended and NCCL has shut down, under deadlines.
class NcclFactory {
 public:
  virtual ~NcclFactory() = default;

  // One name per GPU. The previous communicator set must be out of use. Its
  // communicators are kept unless NCCL itself had to be aborted.
  virtual CommunicatorSet MakeSet(std::vector<std::string> names,
                                  absl::Duration timeout) = 0;

  // The rest is for GPUs that are part of a job.

  // MakeSet, with the communicators of the last Reconnect. If those have
  // failed, so has the communicator set.
  virtual CommunicatorSet MakeSetIn(
      const std::shared_ptr<distributed::Coordinator>& coordinator,
      absl::Duration timeout) = 0;

  // What tells each GPU from the others on its host, as NCCL sees it: processes
  // with different values of NCCL_HOSTID share no GPU.
  virtual absl::StatusOr<std::vector<std::string>> BusIds() const = 0;

  // Once a round has begun: blocks until NCCL can be used in all processes, if
  // need be with new communicators. True if it made some, so that the
  // communicator set must be replaced.
  virtual absl::StatusOr<bool> Reconnect(distributed::Coordinator& coordinator,
                                         absl::Duration timeout) = 0;

  // Blocks until the work enqueued so far has ended, or `group` is aborted.
  virtual absl::Status AwaitWork(const LocalGroup& group) = 0;
};

// Rank i is on the CUDA device gpus[i]. Fails as CheckNcclLoads does, and with
// INVALID_ARGUMENT for a repeated GPU.
absl::StatusOr<std::unique_ptr<NcclFactory>> CreateNcclFactory(
    std::vector<int> gpus, NcclArithmetic arithmetic);

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_NCCL_NCCL_FACTORY_H_
