// What the built-in kernels of every type of device share on the host.

#ifndef PARDEV_HOSTS_EAGER_BUILTIN_KERNELS_H_
#define PARDEV_HOSTS_EAGER_BUILTIN_KERNELS_H_

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal {

// Kernels by the name of their op.
using KernelList = std::vector<std::pair<std::string_view, Kernel>>;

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

inline size_t RowSize(const KernelInput& x) {
  return x.size() == 0 ? 0 : x.size() / x.spec().shape[0];
}

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_BUILTIN_KERNELS_H_
