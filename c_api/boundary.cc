#include "c_api/boundary.h"

#include <cxxabi.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <new>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "pardev/c/pardev.h"
#include "pardev/collectives/communicator.h"

struct pardev_error {   // NOLINT(readability-identifier-naming)
  absl::Status status;  // Keeps its payloads on the way through a callback.
  std::string message;  // Ends with a zero byte, as that of a status may not.
};

namespace pardev::internal::c {
namespace {

static_assert(PARDEV_FLOAT8_E8M0FNU == static_cast<int>(DType::kFloat8E8M0Fnu));
static_assert(PARDEV_XOR == static_cast<int>(Reduction::kXor));
static_assert(PARDEV_BACKEND_MPI == 1 + static_cast<int>(BackendKind::kMpi));
static_assert(PARDEV_MAX_NDIM == kMaxRank && PARDEV_ANY_SOURCE == kAnySource);

// Needs no memory, and is never freed.
pardev_error* OutOfMemory() {
  static pardev_error error = {absl::ResourceExhaustedError(""),
                               "out of memory"};
  return &error;
}

pardev_error* MakeError(int code, const char* message) noexcept {
  try {
    return NewError({static_cast<absl::StatusCode>(code), message});
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

// The bytes after `struct_size`.
size_t FieldBytes(const void* theirs, const char* name) {
  constexpr size_t kMostBytes = 4096;
  const size_t size = *static_cast<const size_t*>(theirs);
  if (size == 0 || size % sizeof(size) != 0 || size > kMostBytes) {
    Throw(absl::InvalidArgumentError(
        absl::StrCat("the struct_size of `", name, "` is ", size,
                     "; set it to the sizeof the struct")));
  }
  return size - sizeof(size);
}

}  // namespace

pardev_error* NewError(const absl::Status& status) noexcept {
  try {
    return new pardev_error{status, std::string(status.message())};
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

pardev_error* CurrentError() {
  try {
    throw;
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_cancel, which aborts the process if swallowed.
  } catch (const absl::Status& status) {
    return NewError(status);
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  } catch (const std::exception& error) {
    return MakeError(PARDEV_UNKNOWN, error.what());
  } catch (...) {
    return MakeError(PARDEV_UNKNOWN, "an exception");
  }
}

absl::Status StatusOf(const pardev_error* error) {
  return error == nullptr ? absl::OkStatus() : error->status;
}

absl::Status Consume(pardev_error* error) {
  absl::Status status = StatusOf(error);
  pardev_error_destroy(error);
  return status;
}

void Throw(const absl::Status& error) { throw absl::Status(error); }

void ThrowNull(const char* name) {
  Throw(absl::InvalidArgumentError(absl::StrCat("`", name, "` is null")));
}

void ThrowRange(const char* name, int64_t value, int64_t least, int64_t most) {
  Throw(absl::InvalidArgumentError(absl::StrCat(
      "`", name, "` is ", value, "; the limit is ", least, " to ", most)));
}

void ThrowNoRoom(const char* name, size_t had, size_t size) {
  Throw(absl::OutOfRangeError(absl::StrCat("`", name, "` has room for ", had,
                                           ", but needs it for ", size)));
}

void ReadStruct(const void* theirs, void* ours, size_t size, const char* name) {
  const size_t bytes = FieldBytes(theirs, name);
  const size_t common = std::min(bytes, size - sizeof(size));
  const char* const fields = static_cast<const char*>(theirs) + sizeof(size);
  if (std::any_of(fields + common, fields + bytes,
                  [](char byte) { return byte != 0; })) {
    Throw(absl::UnimplementedError(absl::StrCat(
        "`", name, "` sets a field that pardev " PARDEV_VERSION " lacks")));
  }
  std::memcpy(static_cast<char*>(ours) + sizeof(size), fields, common);
}

void WriteStruct(const void* ours, size_t size, void* theirs,
                 const char* name) {
  const size_t bytes = FieldBytes(theirs, name);
  const size_t common = std::min(bytes, size - sizeof(size));
  char* const fields = static_cast<char*>(theirs) + sizeof(size);
  std::memcpy(fields, static_cast<const char*>(ours) + sizeof(size), common);
  std::memset(fields + common, 0, bytes - common);
}

std::optional<BackendKind> BackendFrom(int backend) {
  if (InRange(backend, "backend", 0, PARDEV_BACKEND_MPI) == 0) return {};
  return static_cast<BackendKind>(backend - 1);
}

absl::Duration DurationFrom(double seconds, const char* name) {
  if (std::isnan(seconds) || seconds < 0) {
    Throw(absl::InvalidArgumentError(absl::StrCat(
        "`", name, "` is ", seconds, ", and must be zero or more seconds")));
  }
  return absl::Seconds(seconds);
}

std::optional<absl::Duration> TimeoutFrom(double seconds) {
  if (seconds == 0) return {};
  return DurationFrom(seconds, "timeout");
}

extern "C" {

const char* pardev_version() { return PARDEV_VERSION; }

int pardev_abi_minor() { return PARDEV_ABI_MINOR; }

pardev_error* pardev_error_create(int code, const char* message) {
  const bool known = code > PARDEV_OK && code <= PARDEV_UNAUTHENTICATED;
  return MakeError(known ? code : PARDEV_UNKNOWN,
                   message == nullptr ? "" : message);
}

int pardev_error_code(const pardev_error* error) {
  return static_cast<int>(StatusOf(error).code());
}

const char* pardev_error_message(const pardev_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}

void pardev_error_destroy(pardev_error* error) {
  if (error != nullptr && error != OutOfMemory()) delete error;
}

}  // extern "C"
}  // namespace pardev::internal::c
