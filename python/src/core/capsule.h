// DLPack's structs as Python passes them: in capsules.

#ifndef PARDEV_PYTHON_SRC_CORE_CAPSULE_H_
#define PARDEV_PYTHON_SRC_CORE_CAPSULE_H_

#include <nanobind/nanobind.h>

#include <memory>
#include <type_traits>

#include "hosts/eager/dlpack/abi.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {

namespace dlpack = internal::dlpack;

template <typename Managed>
inline constexpr const char* kCapsuleName =
    std::is_same_v<Managed, dlpack::Legacy> ? "dltensor" : "dltensor_versioned";

template <typename Managed>
inline constexpr const char* kUsedCapsuleName =
    std::is_same_v<Managed, dlpack::Legacy> ? "used_dltensor"
                                            : "used_dltensor_versioned";

// Null unless `capsule` holds a Managed that nobody has taken.
template <typename Managed>
Managed* PeekInCapsule(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(
      PyCapsule_GetPointer(capsule, kCapsuleName<Managed>));
}

// The same, but takes it. Any thread may drop the result.
template <typename Managed>
std::shared_ptr<Managed> TakeFromCapsule(nb::handle capsule) {
  auto* const managed = PeekInCapsule<Managed>(capsule.ptr());
  if (managed == nullptr) return nullptr;
  PyCapsule_SetName(capsule.ptr(), kUsedCapsuleName<Managed>);
  return {managed, [](Managed* taken) {
            DestroyUnderGil(
                [](void* self) {
                  EnterPython(
                      [self] { dlpack::Release(static_cast<Managed*>(self)); });
                },
                taken);
          }};
}

// Takes `managed` over.
template <typename Managed>
nb::object ToCapsule(Managed* managed) {
  PyObject* const capsule = PyCapsule_New(
      managed, kCapsuleName<Managed>,
      [](PyObject* self) { dlpack::Release(PeekInCapsule<Managed>(self)); });
  if (capsule != nullptr) return nb::steal(capsule);
  dlpack::Release(managed);
  throw nb::python_error();
}

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_CAPSULE_H_
