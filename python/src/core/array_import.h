// Reads other libraries' arrays, over DLPack. All of it needs the GIL, and may
// raise.

#ifndef PARDEV_PYTHON_SRC_CORE_ARRAY_IMPORT_H_
#define PARDEV_PYTHON_SRC_CORE_ARRAY_IMPORT_H_

#include <nanobind/nanobind.h>

#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/collectives/dtype.h"

namespace pardev::python {

// Whether `value` is a number or a list, and so has no dtype of its own.
bool IsPlain(nanobind::handle value);

// The dtype that DTypeName calls `name`.
DType DTypeNamed(const nanobind::str& name);

// A destination is the memory of `value`, never a copy.
internal::dlpack::ForeignArray ImportArray(nanobind::handle value,
                                           bool as_destination);

// Tells autograd that the imported arrays which start at `data` will change.
void AnnounceWrite(const void* data);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_ARRAY_IMPORT_H_
