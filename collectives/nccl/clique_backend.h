#ifndef PARDEV_COLLECTIVES_NCCL_CLIQUE_BACKEND_H_
#define PARDEV_COLLECTIVES_NCCL_CLIQUE_BACKEND_H_

#include <memory>

#include "collectives/backend.h"
#include "collectives/local_group.h"
#include "collectives/nccl/clique.h"
#include "collectives/nccl/nccl_factory.h"

namespace pardev::internal::nccl {

// The back end of the local `rank`, whose peers in this process meet in
// `group`. `coordinator` is null unless the group spans processes, and then
// keeps it alive.
std::unique_ptr<Backend> CreateCliqueBackend(
    std::shared_ptr<Clique> clique, std::shared_ptr<LocalGroup> group,
    distributed::Coordinator* coordinator, int rank, NcclArithmetic arithmetic);

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_CLIQUE_BACKEND_H_
