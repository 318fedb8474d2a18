// The CPU kernels of the built-in ops. Their shape functions have passed.

#ifndef PARDEV_HOSTS_EAGER_CPU_KERNELS_H_
#define PARDEV_HOSTS_EAGER_CPU_KERNELS_H_

#include "hosts/eager/builtin_kernels.h"

namespace pardev::internal::cpu {

KernelList ConversionKernels();
KernelList ElementwiseKernels();
KernelList IndexingKernels();
KernelList MatMulKernels();
KernelList RandomKernels();
KernelList ReductionKernels();
KernelList TrainingKernels();

inline KernelList Kernels() {
  KernelList all;
  for (const KernelList& part :
       {ConversionKernels(), ElementwiseKernels(), IndexingKernels(),
        MatMulKernels(), RandomKernels(), ReductionKernels(),
        TrainingKernels()}) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

}  // namespace pardev::internal::cpu

#endif  // PARDEV_HOSTS_EAGER_CPU_KERNELS_H_
