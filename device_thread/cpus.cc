#include "pardev/device_thread/cpus.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "device_thread/cgroup.h"
#include "device_thread/topology.h"

namespace pardev {
namespace {

int MeasureUsableCpus() {
  cpu_set_t mask[8] = {};  // Room for 8,192 CPUs.
  double cpus = 1;
  if (sched_getaffinity(getpid(), sizeof(mask), mask) == 0) {
    cpus = CPU_COUNT_S(sizeof(mask), mask);
  }
  cpus = std::min(cpus, internal::CgroupCpuQuota().value_or(cpus));
  return std::max(1, static_cast<int>(cpus));
}

}  // namespace

int UsableCpuCount() {
  static const int count = MeasureUsableCpus();
  return count;
}

int UsableCoreCount() {
  static const int count =
      std::min(UsableCpuCount(),
               internal::CoresInAffinityMask().value_or(UsableCpuCount()));
  return count;
}

}  // namespace pardev
