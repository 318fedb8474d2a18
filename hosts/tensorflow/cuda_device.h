#ifndef PARDEV_HOSTS_TENSORFLOW_CUDA_DEVICE_H_
#define PARDEV_HOSTS_TENSORFLOW_CUDA_DEVICE_H_

#include <optional>

namespace pardev::internal::tf {

// The CUDA device whose memory holds `address`. None if it is other memory,
// such as another vendor's GPU's, or if pardev cannot use CUDA here.
std::optional<int> CudaDeviceOf(const void* address);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_CUDA_DEVICE_H_
