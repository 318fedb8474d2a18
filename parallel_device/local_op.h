// Ops that do not involve the other processes of a parallel device.
//
// Such an op runs on this process's replicas, whatever the others run, and has
// no collectives. It is for hosts whose choice of ops depends on local shapes
// and caches, and so differs between processes.

#ifndef PARDEV_PARALLEL_DEVICE_LOCAL_OP_H_
#define PARDEV_PARALLEL_DEVICE_LOCAL_OP_H_

#include "absl/strings/string_view.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal {

inline constexpr absl::string_view kLocalAttribute = "pardev.local";

inline void MakeLocal(Op& op) { op.attributes.Set(kLocalAttribute, true); }

inline bool IsLocal(const Op& op) {
  return op.attributes.Find(kLocalAttribute) != nullptr;
}

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_LOCAL_OP_H_
