// What every function of the C ABI does with its errors and its arguments.
//
// The helpers that check an argument throw an absl::Status, which Guard catches
// with any other exception. So a good call pays for the comparisons alone.

#ifndef PARDEV_C_API_BOUNDARY_H_
#define PARDEV_C_API_BOUNDARY_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pardev/c/pardev.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal::c {

// `status` is not OK.
pardev_error* NewError(const absl::Status& status) noexcept;
// Describes the exception being handled.
pardev_error* CurrentError();

absl::Status StatusOf(const pardev_error* error);
// Also destroys the error, which a callback has returned.
absl::Status Consume(pardev_error* error);

// Runs `body`, which returns a status or nothing.
template <typename Body>
pardev_error* Guard(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return nullptr;
    } else {
      const absl::Status status = body();
      return status.ok() ? nullptr : NewError(status);
    }
  } catch (...) {
    return CurrentError();
  }
}

[[noreturn]] void Throw(const absl::Status& error);
[[noreturn]] void ThrowNull(const char* name);
[[noreturn]] void ThrowNoRoom(const char* name, size_t had, size_t size);
[[noreturn]] void ThrowRange(const char* name, int64_t value, int64_t least,
                             int64_t most);

template <typename T>
T Value(absl::StatusOr<T> result) {
  if (!result.ok()) Throw(result.status());
  return *std::move(result);
}

template <typename T>
T* Need(T* pointer, const char* name) {
  if (pointer == nullptr) ThrowNull(name);
  return pointer;
}

inline int64_t InRange(int64_t value, const char* name, int64_t least,
                       int64_t most) {
  if (value < least || value > most) ThrowRange(name, value, least, most);
  return value;
}

// `items` may be null if there are none.
template <typename T>
absl::Span<T> SpanOf(T* items, size_t count, const char* name) {
  if (count == 0) return {};
  if (count > PTRDIFF_MAX / sizeof(T)) {
    ThrowRange("count", static_cast<int64_t>(count), 0,
               PTRDIFF_MAX / sizeof(T));
  }
  return {Need(items, name), count};
}

// Sets `room` to `size`, and throws if it was less.
inline void Fit(size_t size, size_t& room, const char* name) {
  const size_t had = std::exchange(room, size);
  if (size > had) ThrowNoRoom(name, had, size);
}

// These copy the fields that both sides know, after `struct_size`. A field that
// the caller has and we lack is refused if it is set, and zeroed in a result.
void ReadStruct(const void* theirs, void* ours, size_t size, const char* name);
void WriteStruct(const void* ours, size_t size, void* theirs, const char* name);

// Null gives the defaults.
template <typename T>
T Read(const T* theirs, const char* name) {
  T ours = {};
  if (theirs != nullptr) ReadStruct(theirs, &ours, sizeof(T), name);
  return ours;
}

template <typename T>
void Write(const T& ours, T* theirs, const char* name = "info") {
  WriteStruct(&ours, sizeof(T), Need(theirs, name), name);
}

inline DType DTypeFrom(int64_t dtype) {
  return static_cast<DType>(InRange(dtype, "dtype", 0, PARDEV_FLOAT8_E8M0FNU));
}

inline Reduction ReductionFrom(int reduction) {
  return static_cast<Reduction>(InRange(reduction, "reduction", 0, PARDEV_XOR));
}

inline TensorSpec SpecFrom(const pardev_spec* spec) {
  const int64_t ndim = InRange(Need(spec, "spec")->ndim, "ndim", 0, kMaxRank);
  TensorSpec result = {DTypeFrom(spec->dtype)};
  for (const int64_t size : SpanOf(spec->shape, ndim, "shape")) {
    result.shape.push_back(size);
  }
  return result;
}

std::optional<BackendKind> BackendFrom(int backend);
absl::Duration DurationFrom(double seconds, const char* name);
// For an option, where zero means the default.
std::optional<absl::Duration> TimeoutFrom(double seconds);

}  // namespace pardev::internal::c

#endif  // PARDEV_C_API_BOUNDARY_H_
