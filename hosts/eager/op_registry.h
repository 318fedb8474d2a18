#ifndef PARDEV_HOSTS_EAGER_OP_REGISTRY_H_
#define PARDEV_HOSTS_EAGER_OP_REGISTRY_H_

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

class EagerDevice;

// A built-in op that works on handles rather than on elements.
struct OpCall {
  EagerDevice& device;
  const Attributes& attributes;
  // Each is a DenseTensor or a Variable of `device`.
  absl::Span<const Tensor> inputs;
  Replica* replica;
  // The op's kernel for this device, if it has one.
  const Kernel& kernel;
};

// An op has a handler, a function, or a shape function above its kernels.
struct OpDefinition {
  static constexpr int kAnyInputs = -1;

  int input_count = kAnyInputs;
  ShapeFunction shape_function;
  // Every attribute that a built-in op knows.
  std::vector<absl::string_view> attributes;
  // If the output would have the first input's spec, it is that input.
  bool forwards_input = false;
  // A shortcut past the shape function: it gives the output the spec of the one
  // or two inputs, whenever they share a spec whose dtype is arithmetic.
  bool elementwise = false;
  // Whether the replicas meet in this op. If so, its failure on one fails the
  // execution, or that replica's next call could pair with its peers' last.
  bool (*is_collective)(const Attributes& attributes) = nullptr;
  absl::StatusOr<Tensors> (*handler)(const OpCall& call) = nullptr;
  Function function;
  std::array<Kernel, 2> kernels;  // By DeviceType.
};

// The ops that users have added to a context. Thread-safe.
class OpRegistry {
 public:
  absl::Status Add(absl::string_view name, OpDefinition definition);
  absl::Status AddKernel(absl::string_view name, DeviceType type,
                         Kernel kernel);

  // Null if absent. A later AddKernel does not change the result.
  std::shared_ptr<const OpDefinition> Find(const std::string& name) const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const OpDefinition>> ops_;
};

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_OP_REGISTRY_H_
