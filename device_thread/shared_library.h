#ifndef PARDEV_DEVICE_THREAD_SHARED_LIBRARY_H_
#define PARDEV_DEVICE_THREAD_SHARED_LIBRARY_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace pardev::internal {

// A library loaded at run time. It is never unloaded.
class SharedLibrary {
 public:
  // A global library's symbols serve those loaded later, and are looked up in
  // the whole process, since a program that links it may hold its objects
  // itself.
  enum class Scope : uint8_t { kLocal, kGlobal };

  // Loads the file that the environment variable `variable` names, or else the
  // first of `files` that loads. FAILED_PRECONDITION, with the remedy to
  // install `product`, if that fails.
  static absl::StatusOr<SharedLibrary> Open(absl::Span<const char* const> files,
                                            const char* product,
                                            const char* variable, Scope scope);
  static absl::StatusOr<SharedLibrary> Open(const char* file,
                                            const char* variable) {
    return Open({file}, file, variable, Scope::kLocal);
  }

  // The library that the process has loaded already: one that makes `symbol`
  // global, or one of `files`.
  static std::optional<SharedLibrary> FindLoaded(
      const char* symbol, absl::Span<const char* const> files, Scope scope);

  // Sets `result`, a pointer or an integer as wide, to the address of a
  // function or an object. FAILED_PRECONDITION if the library lacks `name`.
  template <typename Address>
  absl::Status Find(const char* name, Address& result) const {
    absl::StatusOr<void*> address = FindAddress(name);
    if (address.ok()) result = reinterpret_cast<Address>(*address);
    return address.status();
  }

  const std::string& file() const { return file_; }

 private:
  SharedLibrary(void* handle, std::string file)
      : handle_(handle), file_(std::move(file)) {}

  static std::optional<SharedLibrary> Load(const char* file, int flags,
                                           Scope scope);
  absl::StatusOr<void*> FindAddress(const char* name) const;

  void* handle_;
  std::string file_;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_SHARED_LIBRARY_H_
