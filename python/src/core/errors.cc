#include "python/src/core/errors.h"

#include <nanobind/nanobind.h>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {

void Raise(const absl::Status& error) {
  const nb::object exception =
      CallHelper("Error", {ToStr(absl::StatusCodeToString(error.code())).ptr(),
                           ToStr(error.message()).ptr()});
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

absl::Status StatusOf(const nb::python_error& error) {
  return StatusOfException(error.value());
}

absl::Status StatusOfException(nb::handle exception) {
  try {
    const nb::object description = CallHelper("describe", {exception.ptr()});
    const auto name = nb::cast<nb::str>(description[0]);
    const auto text = nb::cast<nb::bytes>(description[1]);
    auto code = absl::StatusCode::kUnauthenticated;
    while (code != absl::StatusCode::kOk &&
           absl::StatusCodeToString(code) != name.c_str()) {
      code = static_cast<absl::StatusCode>(static_cast<int>(code) - 1);
    }
    return {code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
            absl::string_view(text.c_str(), text.size())};
  } catch (const nb::python_error&) {
    return absl::UnknownError(nb::inst_name(exception).c_str());
  }
}

nb::str ToStr(absl::string_view text) {
  PyObject* const result = PyUnicode_DecodeUTF8(
      text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (result == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(result);
}

}  // namespace pardev::python
