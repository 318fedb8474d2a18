#ifndef PARDEV_PYTHON_SRC_CORE_DOCUMENTED_CLASS_H_
#define PARDEV_PYTHON_SRC_CORE_DOCUMENTED_CLASS_H_

#include <nanobind/nanobind.h>

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {

// What _core.pyi says of a name, such as "ParallelDevice.run".
inline nb::str Docstring(absl::string_view name) {
  return nb::str(CallHelper("docstring", {ToStr(name).ptr()}));
}

// Defines a class of the package, with the docstrings of _core.pyi.
template <typename T>
class DocumentedClass {
 public:
  template <typename... Extra>
  DocumentedClass(nb::module_& module, const char* name, const Extra&... extra)
      : name_(name), type_(module, name, Docstring(name).c_str(), extra...) {
    type_.attr("__module__") = "pardev";
  }

  template <typename Function, typename... Extra>
  DocumentedClass& Method(const char* name, Function function,
                          const Extra&... extra) {
    type_.def(name, std::move(function), extra..., Describe(name).c_str());
    return *this;
  }

  template <typename Getter>
  DocumentedClass& Property(const char* name, Getter getter) {
    type_.def_prop_ro(name, std::move(getter), Describe(name).c_str());
    return *this;
  }

  nb::class_<T>& type() { return type_; }

 private:
  nb::str Describe(const char* member) const {
    return Docstring(absl::StrCat(name_, ".", member));
  }

  std::string name_;
  nb::class_<T> type_;
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_DOCUMENTED_CLASS_H_
