// The CPU kernels of the built-in ops. Their shape functions have passed.

#ifndef PARDEV_HOSTS_EAGER_CPU_KERNELS_H_
#define PARDEV_HOSTS_EAGER_CPU_KERNELS_H_

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::cpu {

// Kernels by the name of their op.
using KernelList = std::vector<std::pair<std::string_view, Kernel>>;

KernelList ConversionKernels();
KernelList ElementwiseKernels();
KernelList IndexingKernels();
KernelList MatMulKernels();
KernelList RandomKernels();
KernelList ReductionKernels();

inline KernelList Kernels() {
  KernelList all;
  for (const KernelList& part :
       {ConversionKernels(), ElementwiseKernels(), IndexingKernels(),
        MatMulKernels(), RandomKernels(), ReductionKernels()}) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

// As VisitDType, for a dtype that has passed CheckFloat.
template <typename Visitor>
decltype(auto) VisitFloat(DType dtype, Visitor visitor) {
  return dtype == DType::kFloat32 ? visitor(float{}) : visitor(double{});
}

// As VisitDType, for a dtype that has passed CheckArithmetic.
template <typename Visitor>
decltype(auto) VisitArithmetic(DType dtype, Visitor visitor) {
  if (IsFloat(dtype)) return VisitFloat(dtype, visitor);
  return dtype == DType::kInt32 ? visitor(int32_t{}) : visitor(int64_t{});
}

}  // namespace pardev::internal::cpu

#endif  // PARDEV_HOSTS_EAGER_CPU_KERNELS_H_
