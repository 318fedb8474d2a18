#include "hosts/eager/op_registry.h"

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "hosts/eager/builtin_ops.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal {

absl::Status OpRegistry::Add(absl::string_view name, OpDefinition definition) {
  if (name.empty()) return absl::InvalidArgumentError("an op needs a name");
  const auto shared =
      std::make_shared<const OpDefinition>(std::move(definition));
  const bool reserved = FindBuiltinOp(name) != nullptr ||
                        name == "ParallelPack" || name == "ParallelUnpack";
  const std::scoped_lock lock(mutex_);
  if (reserved || !ops_.try_emplace(std::string(name), shared).second) {
    return absl::AlreadyExistsError(
        absl::StrCat("there is already an op named \"", name, "\""));
  }
  return absl::OkStatus();
}

absl::Status OpRegistry::AddKernel(absl::string_view name, DeviceType type,
                                   Kernel kernel) {
  if (FindBuiltinOp(name) != nullptr) {
    return absl::AlreadyExistsError(
        absl::StrCat(name, " is built in, and its kernels cannot be replaced"));
  }
  const std::scoped_lock lock(mutex_);
  const auto found = ops_.find(std::string(name));
  if (found == ops_.end() || !found->second->shape_function) {
    return absl::NotFoundError(absl::StrCat(
        "no op named \"", name, "\" takes kernels; call RegisterOp first"));
  }
  auto updated = std::make_shared<OpDefinition>(*found->second);
  Kernel& slot = updated->kernels.at(static_cast<size_t>(type));
  if (slot) {
    return absl::AlreadyExistsError(
        absl::StrCat(name, " already has a kernel for this type of device"));
  }
  slot = std::move(kernel);
  found->second = std::move(updated);
  return absl::OkStatus();
}

std::shared_ptr<const OpDefinition> OpRegistry::Find(
    const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = ops_.find(name);
  return found == ops_.end() ? nullptr : found->second;
}

}  // namespace pardev::internal
