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
#include "python/src/core/array_import.h"
#include "python/src/core/capsule.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/tensor.h"

namespace pardev::python {
namespace {

// The ops that need all inputs to be of one dtype.
constexpr std::string_view kUniformOps[] = {"Add",   "Sub",    "Mul",     "Div",
                                            "Equal", "MatMul", "ReluGrad"};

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
  return {.array = ImportArray(value, /*as_destination=*/false)};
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
  return ImportArray(value, /*as_destination=*/true);
}

ForeignArray DestinationOf(const Tensor& tensor) {
  if (internal::DenseTensor::From(tensor) == nullptr) {
    Raise(absl::InvalidArgumentError(
        "out: expected the value of one device, not a variable or a tensor of "
        "another parallel device"));
  }
  AnnounceWrite(internal::DenseTensor::Of(tensor).memory().data);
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
                     nb::inst_name(inputs).c_str())));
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
  return DTypeNamed(nb::str(CallHelper("dtype_name", {value.ptr()})));
}

Shape ReadShape(nb::handle value) {
  if (PySequence_Check(value.ptr()) == 0) return {ReadInteger(value)};
  Shape shape;
  for (const nb::handle size : value) shape.push_back(ReadInteger(size));
  return shape;
}

Shape ReadCounts(nb::handle value) {
  if (!nb::hasattr(value, "tolist")) return ReadShape(value);
  return ReadShape(Call(value.attr("tolist"), {}));
}

std::string ReadPath(nb::handle value) {
  const nb::bytes path(nb::module_::import_("os").attr("fsencode")(value));
  return {path.c_str(), path.size()};
}

std::optional<absl::Duration> ReadTimeout(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  if (std::isnan(*seconds)) {
    Raise(absl::InvalidArgumentError("the timeout is not a number"));
  }
  return absl::Seconds(*seconds);
}

}  // namespace pardev::python
