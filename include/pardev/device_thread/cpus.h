#ifndef PARDEV_DEVICE_THREAD_CPUS_H_
#define PARDEV_DEVICE_THREAD_CPUS_H_

namespace pardev {

// The logical CPUs that this process may really use: its affinity mask, capped
// by its cgroup's quota. At least 1. Measured on the first call.
int UsableCpuCount();

// As UsableCpuCount, but the hardware threads of one core count once. A good
// number of CPU devices for arithmetic.
int UsableCoreCount();

}  // namespace pardev

#endif  // PARDEV_DEVICE_THREAD_CPUS_H_
