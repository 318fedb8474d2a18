#ifndef PARDEV_TRAINING_BUILTIN_GRADIENTS_H_
#define PARDEV_TRAINING_BUILTIN_GRADIENTS_H_

#include "absl/strings/string_view.h"
#include "pardev/training/gradient_registry.h"

namespace pardev::internal {

// Empty unless `op` is a built-in op with a gradient.
GradientFunction FindBuiltinGradient(absl::string_view op);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_BUILTIN_GRADIENTS_H_
