#include "gpu/shared_library.h"

#include <dlfcn.h>

#include <cstdlib>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace pardev::internal::cuda {

absl::StatusOr<SharedLibrary> SharedLibrary::Open(const char* file,
                                                  const char* variable) {
  const char* chosen = secure_getenv(variable);
  SharedLibrary library;
  library.file_ = chosen != nullptr && *chosen != '\0' ? chosen : file;
  library.handle_ = dlopen(library.file_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library.handle_ != nullptr) return library;
  return absl::FailedPreconditionError(
      absl::StrCat("cannot load ", dlerror(), ". Install ", file, ", or set ",
                   variable, " to its path"));
}

absl::StatusOr<void*> SharedLibrary::FindAddress(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address != nullptr) return address;
  return absl::FailedPreconditionError(
      absl::StrCat(file_, " has no function ", name, "; it may be too old"));
}

}  // namespace pardev::internal::cuda
