#include "device_thread/shared_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"

namespace pardev::internal {

std::optional<SharedLibrary> SharedLibrary::Load(const char* file, int flags,
                                                 Scope scope) {
  const bool is_global = scope == Scope::kGlobal;
  void* handle = dlopen(file, flags | (is_global ? RTLD_GLOBAL : RTLD_LOCAL));
  if (handle == nullptr) return std::nullopt;
  return SharedLibrary(is_global ? RTLD_DEFAULT : handle, file);
}

absl::StatusOr<SharedLibrary> SharedLibrary::Open(
    absl::Span<const char* const> files, const char* product,
    const char* variable, Scope scope) {
  const char* chosen = secure_getenv(variable);
  if (chosen != nullptr && *chosen != '\0') files = {&chosen, 1};
  std::string reason;
  for (const char* file : files) {
    if (auto library = Load(file, RTLD_NOW, scope)) return *std::move(library);
    if (reason.empty()) reason = dlerror();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("cannot load ", reason, ". Install ", product, ", or set ",
                   variable, " to its path"));
}

std::optional<SharedLibrary> SharedLibrary::FindLoaded(
    const char* symbol, absl::Span<const char* const> files, Scope scope) {
  if (const void* address = dlsym(RTLD_DEFAULT, symbol)) {
    Dl_info origin = {};
    return SharedLibrary(RTLD_DEFAULT, dladdr(address, &origin) != 0
                                           ? origin.dli_fname
                                           : "the library");
  }
  for (const char* file : files) {
    if (auto library = Load(file, RTLD_LAZY | RTLD_NOLOAD, scope))
      return library;
  }
  return std::nullopt;
}

absl::StatusOr<void*> SharedLibrary::FindAddress(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address != nullptr) return address;
  return absl::FailedPreconditionError(
      absl::StrCat(file_, " has no function ", name, "; it may be too old"));
}

}  // namespace pardev::internal
