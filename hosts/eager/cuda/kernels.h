// The GPU kernels of the built-in ops. Their shape functions have passed.

#ifndef PARDEV_HOSTS_EAGER_CUDA_KERNELS_H_
#define PARDEV_HOSTS_EAGER_CUDA_KERNELS_H_

#include "gpu/stream.h"
#include "hosts/eager/builtin_kernels.h"
#include "hosts/eager/cuda/fault_record.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::gpu {

KernelList ConversionKernels();
KernelList ElementwiseKernels();
KernelList IndexingKernels();
KernelList ReductionKernels();
KernelList TrainingKernels();

// For a call that a GpuDevice makes.
cuda::Stream& StreamOf(const KernelCall& call);
FaultRecord* FaultRecordOf(const KernelCall& call);

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_KERNELS_H_
