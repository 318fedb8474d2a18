// Marks a function that both CPU code and kernels call. A constexpr function
// needs no mark.

#ifndef PARDEV_GPU_HOST_DEVICE_H_
#define PARDEV_GPU_HOST_DEVICE_H_

#ifdef __CUDACC__
#define PARDEV_HOST_DEVICE __host__ __device__
#else
#define PARDEV_HOST_DEVICE
#endif

#endif  // PARDEV_GPU_HOST_DEVICE_H_
