#include "hosts/tensorflow/c_api.h"

#include <dlfcn.h>

#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::tf {
namespace {

// Python keeps its library's symbols out of the global scope.
absl::StatusOr<void*> FindLoadedLibrary() {
  if (dlsym(RTLD_DEFAULT, "TFE_Execute") != nullptr) return RTLD_DEFAULT;
  for (const char* file : {"libtensorflow_cc.so.2", "libtensorflow.so.2"}) {
    if (void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  return absl::FailedPreconditionError(
      "this process has not loaded TensorFlow 2; link libtensorflow, or import "
      "tensorflow first");
}

template <typename Function>
absl::Status Find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function != nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the loaded TensorFlow has no function ", name,
                   "; pardev needs 2.19 or later"));
}

}  // namespace

Api api = {};

absl::Status BindApi() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (api.TFE_Execute != nullptr) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(void* const library, FindLoadedLibrary());
  Api found = {};
  absl::Status status;
#define PARDEV_FIND(result, name, ...) \
  status.Update(Find(library, #name, found.name));
  PARDEV_TENSORFLOW_FUNCTIONS(PARDEV_FIND)
#undef PARDEV_FIND
  if (status.ok()) api = found;
  return status;
}

absl::Status CallStatus::status() const {
  if (ok()) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(api.TF_GetCode(get())),
          api.TF_Message(get())};
}

bool Report(const absl::Status& status, TSL_Status* destination) {
  api.TF_SetStatus(destination, static_cast<int>(status.code()),
                   status.ok() ? "" : std::string(status.message()).c_str());
  return status.ok();
}

}  // namespace pardev::internal::tf
