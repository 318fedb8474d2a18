#include "device_thread/topology.h"

#include <hwloc.h>

#include <cerrno>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace pardev::internal {
namespace {

using Topology =
    std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap MakeBitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

// Null on failure.
Topology LoadTopology() {
  hwloc_topology_t raw = nullptr;
  const bool created = hwloc_topology_init(&raw) == 0;
  Topology topology(created ? raw : nullptr, hwloc_topology_destroy);
  // Without this flag, discovery moves the calling thread from CPU to CPU.
  if (created && (hwloc_topology_set_flags(
                      raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING) != 0 ||
                  hwloc_topology_load(raw) != 0)) {
    topology.reset();
  }
  return topology;
}

}  // namespace

std::optional<int> CoresInAffinityMask() {
  const Topology topology = LoadTopology();
  const Bitmap mask = MakeBitmap();
  if (topology == nullptr || hwloc_get_cpubind(topology.get(), mask.get(),
                                               HWLOC_CPUBIND_PROCESS) != 0) {
    return std::nullopt;
  }
  int cores = 0;
  hwloc_obj_t core = nullptr;
  while ((core = hwloc_get_next_obj_covering_cpuset_by_type(
              topology.get(), mask.get(), HWLOC_OBJ_CORE, core)) != nullptr) {
    ++cores;
  }
  return cores > 0 ? std::optional(cores) : std::nullopt;
}

absl::Status PlaceThisThread(const std::vector<int>& cpus,
                             std::optional<int> numa_node) {
  if (cpus.empty() && !numa_node) return absl::OkStatus();
  const Topology topology = LoadTopology();
  if (topology == nullptr) {
    return absl::ErrnoToStatus(errno, "cannot read the machine's topology");
  }
  hwloc_const_cpuset_t allowed =
      hwloc_topology_get_allowed_cpuset(topology.get());
  if (numa_node) {
    hwloc_obj_t node = hwloc_get_numanode_obj_by_os_index(
        topology.get(), static_cast<unsigned>(*numa_node));
    if (node == nullptr) {
      return absl::InvalidArgumentError(absl::StrCat(
          "NUMA node ", *numa_node, " is not available to this process"));
    }
    allowed = node->cpuset;
    // With one node there is nothing to prefer, and containers forbid the call.
    if (hwloc_get_nbobjs_by_type(topology.get(), HWLOC_OBJ_NUMANODE) > 1 &&
        hwloc_set_membind(topology.get(), node->nodeset, HWLOC_MEMBIND_BIND,
                          HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) !=
            0) {
      return absl::ErrnoToStatus(
          errno, absl::StrCat("cannot use the memory of node ", *numa_node));
    }
  }
  const Bitmap chosen = MakeBitmap();
  for (const int cpu : cpus) {
    if (cpu < 0 || hwloc_bitmap_isset(allowed, cpu) == 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "CPU ", cpu, " is not available to this process",
          numa_node ? absl::StrCat(" on NUMA node ", *numa_node) : ""));
    }
    hwloc_bitmap_set(chosen.get(), cpu);
  }
  if (hwloc_set_cpubind(topology.get(), cpus.empty() ? allowed : chosen.get(),
                        HWLOC_CPUBIND_THREAD) != 0) {
    return absl::ErrnoToStatus(errno, "cannot bind the thread to its CPUs");
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
