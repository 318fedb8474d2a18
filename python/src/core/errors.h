// Carries an absl::Status to Python as pardev.Error, and an exception back.

#ifndef PARDEV_PYTHON_SRC_CORE_ERRORS_H_
#define PARDEV_PYTHON_SRC_CORE_ERRORS_H_

#include <nanobind/nanobind.h>

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace pardev::python {

// All of these need the GIL.

[[noreturn]] void Raise(const absl::Status& error);

inline void RaiseIfError(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}

// The status of a pardev.Error, or UNKNOWN with any other's type and text.
absl::Status StatusOf(const nanobind::python_error& error);
absl::Status StatusOfException(nanobind::handle exception);

// Escapes what is not UTF-8.
nanobind::str ToStr(absl::string_view text);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_ERRORS_H_
