#include "python/src/core/arguments.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/dlpack/abi.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/dlpack.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/capsule.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/tensor.h"

namespace pardev::python {
namespace {

// The ops that need all inputs to be of one dtype.
constexpr std::string_view kUniformOps[] = {"Add",   "Sub",    "Mul",     "Div",
                                            "Equal", "MatMul", "ReluGrad"};

// Whether `value` has no dtype of its own.
bool IsPlain(nb::handle value) {
  PyObject* const object = value.ptr();
  return PyFloat_CheckExact(object) || PyLong_Check(object) ||
         PyList_Check(object) || PyTuple_Check(object);
}

// Returns what __dlpack__ does, or nothing if `value` cannot export itself.
nb::object AskForCapsule(nb::handle value) {
  // Never freed, since threads may outlive the interpreter.
  static PyObject* const method = PyUnicode_InternFromString("__dlpack__");
  static PyObject* const keywords =
      PyTuple_Pack(2, PyUnicode_InternFromString("stream"),
                   PyUnicode_InternFromString("max_version"));
  static PyObject* const version =
      Py_BuildValue("(II)", dlpack::kMajorVersion, dlpack::kMinorVersion);
  // A stream of None makes a GPU's producer order its work before the default.
  PyObject* const arguments[] = {value.ptr(), Py_None, version};
  PyObject* capsule = nullptr;
  EnterPython([&] {
    capsule = PyObject_VectorcallMethod(method, arguments, 1, keywords);
    if (capsule == nullptr && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
      PyErr_Clear();  // The producer predates DLPack 1.0.
      capsule = PyObject_VectorcallMethod(method, arguments, 1, nullptr);
    }
  });
  if (capsule == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(capsule);
}

// JAX's and TensorFlow's arrays say that they are immutable only this way.
bool HasReadOnlyBuffer(nb::handle value) {
  if (PyObject_CheckBuffer(value.ptr()) == 0) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_FULL) != 0) {
    PyErr_Clear();
    return true;
  }
  PyBuffer_Release(&view);
  return false;
}

ForeignArray ReadArray(nb::handle value, bool as_destination) {
  nb::object capsule;
  if (PyCapsule_CheckExact(value.ptr())) {
    capsule = nb::borrow(value);
  } else if (!IsPlain(value)) {
    capsule = AskForCapsule(value);
  }
  bool bfloat16 = false;
  nb::object producer = nb::borrow(value);
  if (!capsule.is_valid()) {
    const nb::object answer = CallHelper(
        as_destination ? "view_for_dlpack" : "read_for_dlpack", {value.ptr()});
    producer = answer[0];
    bfloat16 = nb::cast<bool>(answer[1]);
    capsule = AskForCapsule(producer);
  }
  if (auto managed = TakeFromCapsule<dlpack::Versioned>(capsule)) {
    if (bfloat16) managed->array.element.kind = dlpack::Kind::kBFloat;
    if (as_destination && managed->major == dlpack::kMajorVersion &&
        (managed->flags & dlpack::kCopiedFlag) != 0) {
      Raise(absl::InvalidArgumentError(
          "out: the array exports only a copy of its memory"));
    }
    return ValueOrRaise(ForeignArray::Adopt(std::move(managed), nullptr));
  }
  if (auto managed = TakeFromCapsule<dlpack::Legacy>(capsule)) {
    if (bfloat16) managed->array.element.kind = dlpack::Kind::kBFloat;
    ForeignArray array =
        ValueOrRaise(ForeignArray::Adopt(std::move(managed), nullptr));
    if (HasReadOnlyBuffer(producer)) array.MarkReadOnly();
    return array;
  }
  Raise(absl::InvalidArgumentError(
      "the value is not a DLPack capsule, or has been consumed already"));
}

int64_t ReadInteger(nb::handle value) {
  int64_t result = 0;
  if (nb::try_cast(value, result)) return result;
  Raise(absl::InvalidArgumentError(absl::StrCat(
      "expected an integer of 64 bits, but got ", nb::repr(value).c_str())));
}

Attribute ReadAttribute(std::string_view name, nb::handle value) {
  PyObject* const object = value.ptr();
  if (name == "dtype") return ReadDType(value);
  if (PyBool_Check(object)) return object == Py_True;
  if (uint64_t seed = 0; name == "seed" && nb::try_cast(value, seed)) {
    return seed;
  }
  if (PyLong_Check(object)) return ReadInteger(value);
  if (PyFloat_Check(object)) return nb::cast<double>(value);
  if (std::string_view text; nb::try_cast(value, text)) {
    return std::string(text);
  }
  if (PyList_Check(object) || PyTuple_Check(object)) return ReadShape(value);
  return ReadAttribute(
      name, CallHelper("plain_attribute",
                       {ToStr({name.data(), name.size()}).ptr(), object}));
}

}  // namespace

absl::StatusOr<Tensor> Operand::Place(
    Device& device, absl::Span<const std::shared_ptr<Device>> others) const {
  if (!array) return tensor;
  if (array->gpu() && device.traits().cuda_device != array->gpu()) {
    for (const std::shared_ptr<Device>& other : others) {
      if (other->traits().cuda_device == array->gpu()) {
        return array->ToTensor(*other);
      }
    }
  }
  return array->ToTensor(device);
}

Operand ReadOperand(nb::handle value) {
  if (const PyTensor* const own = PyTensor::From(value)) {
    return {.tensor = own->tensor};
  }
  return {.array = ReadArray(value, /*as_destination=*/false)};
}

Operands ReadOperands(const nb::tuple& values, bool same_dtype) {
  Operands operands(values.size());
  absl::InlinedVector<size_t, 2> plain;
  std::optional<DType> dtype;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (same_dtype && IsPlain(values[i])) {
      plain.push_back(i);
    } else {
      operands[i] = ReadOperand(values[i]);
      dtype = dtype.value_or(operands[i].dtype());
    }
  }
  if (plain.empty()) return operands;
  nb::list numbers;
  for (const size_t i : plain) numbers.append(values[i]);
  const nb::object arrays =
      CallHelper("to_one_dtype",
                 {numbers.ptr(), ToStr(dtype ? DTypeName(*dtype) : "").ptr()});
  for (size_t i = 0; i < plain.size(); ++i) {
    operands[plain[i]] = ReadOperand(arrays[i]);
  }
  return operands;
}

ForeignArray ReadDestination(nb::handle value) {
  if (const PyTensor* const own = PyTensor::From(value)) {
    return DestinationOf(own->tensor);
  }
  return ReadArray(value, /*as_destination=*/true);
}

ForeignArray DestinationOf(const Tensor& tensor) {
  if (internal::DenseTensor::From(tensor) == nullptr) {
    Raise(absl::InvalidArgumentError(
        "out: expected the value of one device, not a variable or a tensor of "
        "another parallel device"));
  }
  std::shared_ptr<dlpack::Versioned> exported(
      reinterpret_cast<dlpack::Versioned*>(ValueOrRaise(ToDLPack(tensor))),
      dlpack::Release<dlpack::Versioned>);
  return ValueOrRaise(ForeignArray::Adopt(std::move(exported), nullptr));
}

OpCall ReadOpCall(std::string_view name, nb::handle inputs,
                  const nb::dict& attributes) {
  if (!PyList_Check(inputs.ptr()) && !PyTuple_Check(inputs.ptr())) {
    Raise(absl::InvalidArgumentError(
        absl::StrCat("an op's inputs must be a list, but are of type ",
                     Py_TYPE(inputs.ptr())->tp_name)));
  }
  OpCall call = {
      .op = {std::string(name)},
      .inputs = ReadOperands(nb::tuple(inputs),
                             std::ranges::count(kUniformOps, name) != 0)};
  for (const auto [key, value] : attributes) {
    const auto text = nb::cast<std::string_view>(key);
    call.op.attributes.Set({text.data(), text.size()},
                           ReadAttribute(text, value));
  }
  return call;
}

Reduction ReadReduction(std::string_view name) {
  const absl::string_view text(name.data(), name.size());
  for (const Reduction reduction : kReductions) {
    if (ReductionName(reduction) == text) return reduction;
  }
  std::string message =
      absl::StrCat("op is \"", text, "\", but must be one of");
  for (const Reduction reduction : kReductions) {
    absl::StrAppend(&message, reduction == kReductions[0] ? " " : ", ",
                    ReductionName(reduction));
  }
  Raise(absl::InvalidArgumentError(message));
}

DType ReadDType(nb::handle value) {
  const nb::str name(CallHelper("dtype_name", {value.ptr()}));
  for (const DType dtype : kDataTypes) {
    if (DTypeName(dtype) == name.c_str()) return dtype;
  }
  Raise(absl::InvalidArgumentError(
      absl::StrCat("the dtype ", name.c_str(), " is not supported")));
}

Shape ReadShape(nb::handle value) {
  if (PySequence_Check(value.ptr()) == 0) return {ReadInteger(value)};
  Shape shape;
  for (const nb::handle size : value) shape.push_back(ReadInteger(size));
  return shape;
}

std::optional<absl::Duration> ReadTimeout(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  if (std::isnan(*seconds)) {
    Raise(absl::InvalidArgumentError("the timeout is not a number"));
  }
  return absl::Seconds(*seconds);
}

}  // namespace pardev::python
