// Stands in for the NCCL back end in a build without CUDA or without nccl.h.

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/nccl/nccl_factory.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/nccl_communicator.h"

namespace pardev {
namespace internal {

absl::Status CheckNcclLoads() {
  return absl::UnimplementedError(
      "this pardev was built without NCCL; build it again with the CUDA "
      "toolkit and nccl.h installed");
}

absl::StatusOr<std::unique_ptr<NcclFactory>> CreateNcclFactory(
    std::vector<int> /*gpus*/,  // NOLINT(performance-unnecessary-value-param)
    NcclArithmetic /*arithmetic*/) {
  return CheckNcclLoads();
}

}  // namespace internal

absl::StatusOr<NcclId> CreateNcclId() { return internal::CheckNcclLoads(); }

absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(
    const NcclId& /*id*/, int /*rank*/, int /*size*/, int /*gpu*/,
    const NcclOptions& /*options*/) {
  return internal::CheckNcclLoads();
}

}  // namespace pardev
