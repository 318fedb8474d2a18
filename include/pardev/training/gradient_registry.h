#ifndef PARDEV_TRAINING_GRADIENT_REGISTRY_H_
#define PARDEV_TRAINING_GRADIENT_REGISTRY_H_

#include <cstddef>
#include <functional>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// One recorded op, on the way back. Valid only during the call.
struct GradientCall {
  // The executor that the tape wraps.
  Executor& executor;
  const Op& op;
  absl::Span<const Tensor> inputs;
  absl::Span<const Tensor> outputs;
  // Null for an output that the target does not depend on; never all null.
  absl::Span<const Tensor> output_gradients;
  // The input whose gradient is wanted.
  size_t input = 0;
};

// Returns the gradient by one input, with that input's dtype and shape, or null
// if no output depends on its value. It is called once for each input that
// leads to a source, possibly from several threads at once, and may throw. To
// work on parallel tensors it must not read shapes or values on the host.
using GradientFunction =
    std::function<absl::StatusOr<Tensor>(const GradientCall& call)>;

// The gradient function of each op: the built-in ones, and those registered.
// Several tapes may use it at once, but not during Register.
class GradientRegistry {
 public:
  // ALREADY_EXISTS if the op has a gradient.
  absl::Status Register(absl::string_view op, GradientFunction function);

  // Empty if the op has none.
  GradientFunction Find(absl::string_view op) const;

 private:
  std::map<std::string, GradientFunction, std::less<>> registered_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_GRADIENT_REGISTRY_H_
