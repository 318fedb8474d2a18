// What pardev/_files.py builds save, load and Checkpoint on.

#ifndef PARDEV_PYTHON_SRC_CORE_FILES_H_
#define PARDEV_PYTHON_SRC_CORE_FILES_H_

#include <nanobind/nanobind.h>

namespace pardev::python {

void DefineFiles(nanobind::module_& module);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_FILES_H_
