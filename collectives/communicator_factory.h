#ifndef PARDEV_COLLECTIVES_COMMUNICATOR_FACTORY_H_
#define PARDEV_COLLECTIVES_COMMUNICATOR_FACTORY_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/communicator_set.h"
#include "collectives/nccl/nccl_factory.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/process_group.h"

namespace pardev::internal {

struct CommunicatorRequest {
  // For each rank: its name, and its CUDA device if it has one.
  std::vector<std::string> names;
  std::vector<std::optional<int>> gpus;
  // As in ParallelDeviceOptions.
  std::optional<BackendKind> backend;
  bool deterministic = false;
  bool native_reductions = false;
  ProcessGroup processes;
  absl::Duration timeout;
};

// Chooses a back end once, and makes one communicator set after another on it.
class CommunicatorFactory {
 public:
  // Fails if the request forces a back end that cannot serve its ranks. If it
  // has several processes, blocks until all have joined.
  static absl::StatusOr<std::unique_ptr<CommunicatorFactory>> Create(
      CommunicatorRequest request);

  BackendKind backend() const { return backend_; }

  // Null unless the communicator sets span processes.
  distributed::Coordinator* coordinator() const { return coordinator_.get(); }

  // For a job, once a round has begun: has NCCL, if it is the back end, connect
  // in all processes or in none. True if the communicator set must then be
  // replaced. Blocks.
  absl::StatusOr<bool> Reconnect(absl::Duration timeout);

  // Before the round commits. NCCL's work may turn to garbage if another
  // process aborts, so this blocks until it has ended, or `comms` has failed.
  absl::Status EndRound(const CommunicatorSet& comms);

  // The previous communicator set must be out of use. One thread at a time.
  CommunicatorSet MakeSet(absl::Duration timeout);

 private:
  explicit CommunicatorFactory(CommunicatorRequest request);

  // Makes `backend` ready and chooses it, or says why it cannot serve.
  absl::Status Adopt(BackendKind backend);
  void AdoptTheBest();
  absl::Status JoinProcesses();
  absl::StatusOr<std::vector<std::string>> OfferGpus();

  const CommunicatorRequest request_;
  std::vector<int> gpus_;  // Of the ranks that have one.
  BackendKind backend_ = BackendKind::kSharedMemory;
  std::shared_ptr<distributed::Coordinator> coordinator_;
  std::unique_ptr<NcclFactory> nccl_;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_COMMUNICATOR_FACTORY_H_
