#ifndef PARDEV_GPU_SHARED_LIBRARY_H_
#define PARDEV_GPU_SHARED_LIBRARY_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pardev::internal::cuda {

// A library loaded at run time. It is never unloaded.
class SharedLibrary {
 public:
  // Loads the file that the environment variable `variable` names, or else
  // `file`. FAILED_PRECONDITION, with the remedy, if that fails.
  static absl::StatusOr<SharedLibrary> Open(const char* file,
                                            const char* variable);

  // FAILED_PRECONDITION if the library lacks `name`.
  template <typename Function>
  absl::Status Find(const char* name, Function*& function) const {
    absl::StatusOr<void*> address = FindAddress(name);
    if (address.ok()) function = reinterpret_cast<Function*>(*address);
    return address.status();
  }

  const std::string& file() const { return file_; }

 private:
  absl::StatusOr<void*> FindAddress(const char* name) const;

  void* handle_ = nullptr;
  std::string file_;
};

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_SHARED_LIBRARY_H_
