#include "hosts/tensorflow/c_api.h"

#include <mutex>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "device_thread/errors.h"
#include "device_thread/shared_library.h"

namespace pardev::internal::tf {

Api api = {};

absl::Status BindApi() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (api.TFE_Execute != nullptr) return absl::OkStatus();
  // Python keeps its library's symbols out of the global scope.
  const std::optional<SharedLibrary> library = SharedLibrary::FindLoaded(
      "TFE_Execute", {"libtensorflow_cc.so.2", "libtensorflow.so.2"},
      SharedLibrary::Scope::kLocal);
  if (!library) {
    return absl::FailedPreconditionError(
        "this process has not loaded TensorFlow 2; link libtensorflow, or "
        "import "
        "tensorflow first");
  }
  Api found = {};
  absl::Status status;
#define PARDEV_FIND(result, name, ...) \
  status.Update(library->Find(#name, found.name));
  PARDEV_TENSORFLOW_FUNCTIONS(PARDEV_FIND)
#undef PARDEV_FIND
  if (!status.ok())
    return WithContext(status, "pardev needs TensorFlow 2.19 or later");
  api = found;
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
