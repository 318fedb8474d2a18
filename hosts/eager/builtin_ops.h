#ifndef PARDEV_HOSTS_EAGER_BUILTIN_OPS_H_
#define PARDEV_HOSTS_EAGER_BUILTIN_OPS_H_

#include <vector>

#include "absl/strings/string_view.h"
#include "hosts/eager/op_registry.h"

namespace pardev::internal {

// Null unless `name` is a built-in op. Takes no lock, and works during exit.
const OpDefinition* FindBuiltinOp(absl::string_view name);

// In no particular order.
std::vector<absl::string_view> BuiltinOpNames();

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_BUILTIN_OPS_H_
