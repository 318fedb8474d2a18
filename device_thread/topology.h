// What hwloc knows of this machine: cores and NUMA nodes.

#ifndef PARDEV_DEVICE_THREAD_TOPOLOGY_H_
#define PARDEV_DEVICE_THREAD_TOPOLOGY_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"

namespace pardev::internal {

// The cores in this process's affinity mask, if the system tells.
std::optional<int> CoresInAffinityMask();

// Binds the calling thread as ThreadOptions describes. INVALID_ARGUMENT names
// a CPU or a node that the process may not use.
absl::Status PlaceThisThread(const std::vector<int>& cpus,
                             std::optional<int> numa_node);

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_TOPOLOGY_H_
