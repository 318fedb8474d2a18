#ifndef PARDEV_HOSTS_TENSORFLOW_OP_TRAITS_H_
#define PARDEV_HOSTS_TENSORFLOW_OP_TRAITS_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "hosts/tensorflow/c_api.h"

namespace pardev::internal::tf {

// What the adapter must know of an op or a function to run it rightly.
struct OpTraits {
  enum class Role {
    kOrdinary,
    kWritesFiles,  // Its first input, if it has one, says where.
    kConstant,
    kShape,  // This and the next two may have a shortcut.
    kReshape,
    kSum,
    kPack,
    kUnpack,
    kDeviceIds,
    kReplica,
    kCollective,
  };

  // Whether it leaves the resource at that input as it was.
  bool OnlyReads(size_t input) const {
    return input < read_only.size() && read_only[input];
  }

  Role role = Role::kOrdinary;
  // It may loop, wait for others, or call back into the host's language.
  bool may_block = false;
  // It is a collective, or a function with one at any depth.
  bool has_collective = false;
  std::vector<bool> read_only;
};

absl::StatusOr<OpTraits> DescribeOp(TFE_Context* context, const char* name);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_OP_TRAITS_H_
