#include "pardev/training/gradient_registry.h"

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "training/builtin_gradients.h"

namespace pardev {

absl::Status GradientRegistry::Register(absl::string_view op,
                                        GradientFunction function) {
  if (!function) {
    return absl::InvalidArgumentError(
        absl::StrCat("the gradient function for ", op, " is empty"));
  }
  if (Find(op)) {
    return absl::AlreadyExistsError(
        absl::StrCat(op, " has a gradient already"));
  }
  registered_.emplace(std::string(op), std::move(function));
  return absl::OkStatus();
}

GradientFunction GradientRegistry::Find(absl::string_view op) const {
  const auto entry = registered_.find(op);
  if (entry != registered_.end()) return entry->second;
  return internal::FindBuiltinGradient(op);
}

}  // namespace pardev
