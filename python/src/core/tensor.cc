#include "python/src/core/tensor.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/dlpack/abi.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/dlpack.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/array_import.h"
#include "python/src/core/capsule.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {
namespace {

using internal::DenseTensor;
using nb::literals::operator""_a;
using Pair = std::pair<int, int>;

constexpr Pair kHost = {static_cast<int>(dlpack::Memory::kHost), 0};

// Null unless the elements lie in host memory.
const DenseTensor* OnHost(const Tensor& tensor) {
  return tensor->device()->traits().host_memory ? DenseTensor::From(tensor)
                                                : nullptr;
}

// As the struct module spells it. Null for bfloat16 and float8.
const char* FormatOf(DType dtype) {
  if (IsComplex(dtype)) return dtype == DType::kComplex64 ? "Zf" : "Zd";
  if (!IsData(dtype)) return nullptr;
  static constexpr const char* kFormats[] = {
      "?", "b", "B", "h", "H", "i", "I", "l", "L", "e", nullptr, "f", "d"};
  static_assert(std::is_same_v<Py_ssize_t, int64_t>, "\"l\" must be 64 bits");
  return kFormats[static_cast<size_t>(dtype)];
}

// Null unless the request cannot be met.
const char* BufferRefusal(const DenseTensor* dense, int flags) {
  if (dense == nullptr) return "the tensor is not in host memory";
  if ((flags & PyBUF_FORMAT) != 0 && FormatOf(dense->dtype()) == nullptr) {
    return "the buffer protocol has neither bfloat16 nor float8";
  }
  if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS &&
      dense->dense_spec().shape.size() > 1) {
    return "the tensor is row-major";
  }
  return nullptr;
}

int GetBuffer(PyObject* object, Py_buffer* view, int flags) {
  const PyTensor* const self = PyTensor::From(object);
  const DenseTensor* const dense = self ? OnHost(self->tensor) : nullptr;
  if (const char* const refusal = BufferRefusal(dense, flags)) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, refusal);
    return -1;
  }
  if (PyBuffer_FillInfo(view, object, dense->memory().data,
                        static_cast<Py_ssize_t>(dense->byte_size()),
                        dense->read_only() ? 1 : 0, flags) != 0) {
    return -1;
  }
  if ((flags & PyBUF_ND) == 0) return 0;  // Plain bytes.
  const Shape& shape = dense->dense_spec().shape;
  view->ndim = static_cast<int>(shape.size());
  view->itemsize = static_cast<Py_ssize_t>(ElementSize(dense->dtype()));
  view->shape = const_cast<Py_ssize_t*>(shape.data());
  view->strides = nullptr;
  if (view->format != nullptr) {
    view->format = const_cast<char*>(FormatOf(dense->dtype()));
  }
  if ((flags & PyBUF_STRIDES) == PyBUF_STRIDES) {
    view->internal = view->strides = PyMem_New(Py_ssize_t, shape.size());
    if (view->strides == nullptr) {
      Py_CLEAR(view->obj);
      PyErr_NoMemory();
      return -1;
    }
    PyBuffer_FillContiguousStrides(view->ndim, view->shape, view->strides,
                                   static_cast<int>(view->itemsize), 'C');
  }
  return 0;
}

void ReleaseBuffer(PyObject* /*object*/, Py_buffer* view) {
  PyMem_Free(view->internal);
}

Pair DLPackDevice(const PyTensor& self) {
  const std::optional<int> gpu = self.tensor->device()->traits().cuda_device;
  return gpu ? Pair(static_cast<int>(dlpack::Memory::kCuda), *gpu) : kHost;
}

nb::object ExportDLPack(const PyTensor& self, std::optional<intptr_t> stream,
                        std::optional<Pair> max_version,
                        std::optional<Pair> device, std::optional<bool> copy) {
  const Pair own = DLPackDevice(self);
  if (device && *device != own && *device != kHost) {
    throw nb::buffer_error("a tensor goes only to its own device or the host");
  }
  DLPackOptions options = {.copy = copy.value_or(false),
                           .to_host = device && *device != own};
  // 1 and -1 leave the default stream, and CUDA gives 2 the same meaning.
  if (stream.value_or(0) > 1) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the protocol passes an int.
    options.stream = reinterpret_cast<void*>(*stream);
  }
  const bool versioned = max_version && max_version->first >= 1;
  const DenseTensor* const dense = DenseTensor::From(self.tensor);
  const bool needs_copy =
      dense == nullptr || options.to_host || (dense->read_only() && !versioned);
  if (needs_copy && copy == false) {
    throw nb::buffer_error("the tensor cannot be exported without a copy");
  }
  const auto run = [&](auto to_dlpack) {
    const auto call = [&] { return to_dlpack(self.tensor, options); };
    const bool instant = own == kHost && !needs_copy && !options.copy;
    return ValueOrRaise(instant ? call() : WithoutGil(call));
  };
  if (versioned) {
    return ToCapsule(reinterpret_cast<dlpack::Versioned*>(run(ToDLPack)));
  }
  return ToCapsule(reinterpret_cast<dlpack::Legacy*>(run(ToLegacyDLPack)));
}

nb::object ReadBytes(const Tensor& tensor) {
  const size_t size = ValueOrRaise(ValueOrRaise(tensor->spec()).ByteSize());
  const nb::object bytes = nb::steal(
      PyByteArray_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!bytes.is_valid()) throw nb::python_error();
  auto* const data =
      reinterpret_cast<std::byte*>(PyByteArray_AsString(bytes.ptr()));
  RaiseIfError(WithoutGil([&] { return tensor->CopyToHost({data, size}); }));
  return bytes;
}

nb::tuple ShapeOf(const PyTensor& self) {
  nb::list dimensions;
  for (const int64_t size : ValueOrRaise(self.tensor->shape())) {
    dimensions.append(size < 0 ? nb::none() : nb::cast(size));
  }
  return nb::tuple(dimensions);
}

nb::object DTypeOf(const PyTensor& self) {
  return CallHelper("numpy_dtype",
                    {ToStr(DTypeName(self.tensor->dtype())).ptr()});
}

// Exposes the memory of a tensor on the host, whatever its dtype.
nb::object ViewBytes(const Tensor& tensor) {
  const DenseTensor& dense = DenseTensor::Of(tensor);
  return ToPython(DenseTensor::Borrow(
      dense.eager_device(),
      {DType::kUint8, {static_cast<int64_t>(dense.byte_size())}},
      dense.memory().data, tensor, dense.read_only()));
}

nb::object ToNumPy(const PyTensor& self, nb::handle dtype = nb::none(),
                   std::optional<bool> copy = std::nullopt) {
  const bool shared = OnHost(self.tensor) != nullptr;
  if (!shared && copy == false) {
    throw nb::value_error("the tensor cannot be read without a copy");
  }
  const nb::object bytes =
      shared ? ViewBytes(self.tensor) : ReadBytes(self.tensor);
  return CallHelper(
      "to_numpy", {bytes.ptr(), DTypeOf(self).ptr(), ShapeOf(self).ptr(),
                   dtype.ptr(), nb::cast(shared ? copy : std::nullopt).ptr()});
}

nb::object Item(const PyTensor& self) { return ToNumPy(self).attr("item")(); }

// What pickle and copy keep: the device's name, the dtype, shape and bytes.
nb::tuple Reduce(nb::pointer_and_handle<PyTensor> self) {
  const Tensor& tensor = self.p->tensor;
  const nb::tuple state = nb::make_tuple(
      ToStr(OnHost(tensor) != nullptr ? tensor->device()->name() : "CPU:0"),
      ToStr(DTypeName(tensor->dtype())), ShapeOf(*self.p), ReadBytes(tensor));
  return nb::make_tuple(nb::module_::import_("copyreg").attr("__newobj__"),
                        nb::make_tuple(self.h.type()), state);
}

void SetState(PyTensor* self, const nb::tuple& state) {
  const std::shared_ptr<Device> device = ValueOrRaise(
      ValueOrRaise(Context::Create())->FindDevice(nb::str(state[0]).c_str()));
  const TensorSpec spec = {DTypeNamed(nb::str(state[1])), ReadShape(state[2])};
  const auto bytes = nb::cast<nb::bytearray>(state[3]);
  new (self) PyTensor{
      .tensor = ValueOrRaise(device->CopyFromHost(
          spec, {static_cast<const std::byte*>(bytes.data()), bytes.size()}))};
}

// NumPy does the work, or PyTorch if the other operand is its own.
void DefineOperators(DocumentedClass<PyTensor>& type) {
  const nb::module_ operators = nb::module_::import_("operator");
  const auto binary = [&](const std::string& name, const nb::object& function,
                          bool reflected) {
    const auto apply = [function, reflected](nb::handle self,
                                             nb::handle other) {
      return CallHelper("apply_binary",
                        {function.ptr(), self.ptr(), other.ptr(),
                         reflected ? Py_True : Py_False});
    };
    type.Method(name.c_str(), apply, "other"_a.none());
  };
  for (const char* name :
       {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}) {
    binary(name, operators.attr(name), /*reflected=*/false);
  }
  for (const absl::string_view name :
       {"add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod",
        "pow", "lshift", "rshift", "and", "or", "xor"}) {
    const std::string forward = absl::StrCat("__", name, "__");
    const nb::object function =
        name == "divmod" ? nb::module_::import_("builtins").attr("divmod")
                         : operators.attr(forward.c_str());
    binary(forward, function, /*reflected=*/false);
    binary(absl::StrCat("__r", name, "__"), function, /*reflected=*/true);
  }
  for (const char* name : {"__neg__", "__pos__", "__abs__", "__invert__",
                           "__iter__", "__index__"}) {
    type.Method(name, [name](const PyTensor& self) {
      return Call(ToNumPy(self).attr(name), {});
    });
  }
  const auto contains = [](const PyTensor& self, nb::handle key) {
    return Call(ToNumPy(self).attr("__contains__"), {key.ptr()});
  };
  type.Method("__contains__", contains, "key"_a.none());
  type.type().attr("__torch_function__") =
      nb::module_::import_("builtins")
          .attr("staticmethod")(Helper("torch_function"));
}

// A slot, since a method __getitem__ would fill that of sequences too, and
// torch.tensor would then take a scalar in a list for one.
PyObject* GetItem(PyObject* self, PyObject* key) {
  PyObject* item = nullptr;
  EnterPython([&] {
    PyObject* const array = PyObject_CallMethod(self, "numpy", nullptr);
    if (array != nullptr) item = PyObject_GetItem(array, key);
    Py_XDECREF(array);
  });
  return item;
}

size_t Length(const PyTensor& self) {
  const Shape shape = ValueOrRaise(self.tensor->shape());
  if (shape.empty()) throw nb::type_error("len() of a scalar tensor");
  // If the components differ in it, spec() says so.
  return shape[0] >= 0 ? shape[0] : ValueOrRaise(self.tensor->spec()).shape[0];
}

int64_t Size(const PyTensor& self) {
  Shape shape = ValueOrRaise(self.tensor->shape());
  if (std::ranges::count(shape, -1) != 0)
    shape = ValueOrRaise(self.tensor->spec()).shape;
  return ValueOrRaise(ElementCount(shape));
}

nb::object Round(const PyTensor& self, nb::handle digits) {
  return Call(nb::module_::import_("builtins").attr("round"),
              {Item(self).ptr(), digits.ptr()});
}

nb::str Represent(const PyTensor& self) {
  return ToStr(absl::StrCat("<pardev.Tensor ",
                            WithoutGil([&] { return self.tensor->Summary(); }),
                            ", ", DTypeName(self.tensor->dtype()), " on ",
                            self.tensor->device()->name(), ">"));
}

PyTypeObject* tensor_type = nullptr;

}  // namespace

const PyTensor* PyTensor::From(nb::handle object) {
  return Py_TYPE(object.ptr()) == tensor_type && nb::inst_ready(object)
             ? nb::inst_ptr<PyTensor>(object)
             : nullptr;
}

nb::object ToPython(Tensor tensor, std::shared_ptr<const void> session) {
  return nb::cast(PyTensor{std::move(session), std::move(tensor)});
}

nb::list ToPython(Tensors tensors, const std::shared_ptr<const void>& session) {
  nb::list list;
  for (Tensor& tensor : tensors) {
    list.append(ToPython(std::move(tensor), session));
  }
  return list;
}

void DefineTensor(nb::module_& module) {
  using Self = const PyTensor&;
  static const PyType_Slot slots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void*>(GetBuffer)},
      {Py_bf_releasebuffer, reinterpret_cast<void*>(ReleaseBuffer)},
      {Py_mp_subscript, reinterpret_cast<void*>(GetItem)},
      {0, nullptr}};
  DocumentedClass<PyTensor> type(module, "Tensor", nb::type_slots(slots),
                                 nb::is_final());
  tensor_type = reinterpret_cast<PyTypeObject*>(type.type().ptr());
  type.Property("shape", ShapeOf)
      .Property("ndim", [](Self self) { return nb::len(ShapeOf(self)); })
      .Property("size", Size)
      .Property("dtype", DTypeOf)
      .Property("device",
                [](const PyTensor& self) {
                  return ToStr(self.tensor->device()->name());
                })
      .Method("numpy", [](Self self) { return ToNumPy(self); })
      .Method("tolist",
              [](Self self) { return ToNumPy(self).attr("tolist")(); })
      .Method("item", Item)
      .Method("__float__", [](Self self) { return nb::float_(Item(self)); })
      .Method("__int__", [](Self self) { return nb::int_(Item(self)); })
      .Method("__complex__",
              [](Self self) {
                return Call(nb::handle(&PyComplex_Type), {Item(self).ptr()});
              })
      .Method("__round__", Round, "ndigits"_a = nb::none())
      .Method("__len__", Length)
      .Method("__reversed__",
              [](Self self) {
                return Call(nb::handle(&PyReversed_Type),
                            {ToNumPy(self).ptr()});
              })
      // Or bytes() would take an integer tensor for a count.
      .Method("__bytes__",
              [](Self self) { return nb::bytes(ReadBytes(self.tensor)); })
      .Method("__reduce__", Reduce)
      .Method("__setstate__", SetState)
      .Method("__bool__", [](Self self) { return nb::bool_(Item(self)); })
      .Method(
          "__format__",
          [](nb::handle self, const nb::str& format) -> nb::object {
            if (nb::len(format) == 0) return nb::str(self);
            return Item(nb::cast<Self>(self)).attr("__format__")(format);
          },
          "format_spec"_a)
      .Method("__repr__", Represent)
      .Method("__array__", ToNumPy, "dtype"_a = nb::none(),
              "copy"_a = nb::none())
      .Method("__dlpack_device__", DLPackDevice)
      .Method("__dlpack__", ExportDLPack, nb::kw_only(),
              "stream"_a = nb::none(), "max_version"_a = nb::none(),
              "dl_device"_a = nb::none(), "copy"_a = nb::none());
  DefineOperators(type);
}

}  // namespace pardev::python
