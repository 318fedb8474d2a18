#ifndef PARDEV_DEVICE_THREAD_CGROUP_H_
#define PARDEV_DEVICE_THREAD_CGROUP_H_

#include <filesystem>
#include <optional>

namespace pardev::internal {

// The tightest CPU quota, in CPUs, of this process's cgroup (version 1 or 2)
// and its ancestors. Reads proc/ and sys/ under `root`.
std::optional<double> CgroupCpuQuota(const std::filesystem::path& root = "/");

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_CGROUP_H_
