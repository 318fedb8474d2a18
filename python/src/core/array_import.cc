#include "python/src/core/array_import.h"

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "hosts/eager/dlpack/abi.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "hosts/eager/dlpack/gpu_access.h"
#include "pardev/collectives/dtype.h"
#include "python/src/core/capsule.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {
namespace {

using internal::dlpack::ForeignArray;

// Lists a tensor of PyTorch's for as long as its memory is shared.
class TrackedTensor {
 public:
  using Table = std::multimap<const void*, nb::handle>;

  // By first element. Never destroyed, as threads may outlive the interpreter.
  static Table& All() {
    static auto* const table = new Table;
    return *table;
  }

  TrackedTensor(nb::object tensor, const dlpack::Array& array,
                std::shared_ptr<const void> memory)
      : memory_(std::move(memory)),
        tensor_(std::move(tensor)),
        entry_(All().emplace(
            static_cast<const std::byte*>(array.data) + array.byte_offset,
            tensor_)) {}
  TrackedTensor(const TrackedTensor&) = delete;
  TrackedTensor& operator=(const TrackedTensor&) = delete;
  ~TrackedTensor() {
    All().erase(entry_);
    EnterPython([this] { tensor_.release().dec_ref(); });
  }

 private:
  std::shared_ptr<const void> memory_;
  nb::object tensor_;
  Table::iterator entry_;
};

// Returns what __dlpack__ does, or else nothing, and sets `refusal` to what it
// raised.
nb::object AskForCapsule(nb::handle value, nb::object& refusal,
                         nb::handle stream = nb::none()) {
  // Never freed, since threads may outlive the interpreter.
  static PyObject* const method = PyUnicode_InternFromString("__dlpack__");
  static PyObject* const keywords =
      PyTuple_Pack(2, PyUnicode_InternFromString("stream"),
                   PyUnicode_InternFromString("max_version"));
  static PyObject* const version =
      Py_BuildValue("(II)", dlpack::kMajorVersion, dlpack::kMinorVersion);
  static PyObject* const old_keywords = PyTuple_GetSlice(keywords, 0, 1);
  PyObject* const arguments[] = {value.ptr(), stream.ptr(), version};
  // A producer from before DLPack 1.0 knows no version, and one on the host may
  // know no stream either.
  for (PyObject* const names :
       {keywords, stream.is_none() ? nullptr : old_keywords}) {
    PyObject* capsule = nullptr;
    EnterPython([&] {
      capsule = PyObject_VectorcallMethod(method, arguments, 1, names);
    });
    if (capsule != nullptr) return nb::steal(capsule);
    const nb::python_error error;
    refusal = nb::borrow(error.value());
    CallHelper("reraise_interruption", {refusal.ptr()});
    if (!error.matches(PyExc_TypeError)) break;
  }
  return {};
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

// A value as its library hands it over.
struct Export {
  nb::object producer;
  nb::object capsule;
  bool is_torch = false;
  std::shared_ptr<void>
      stream;                  // That the producer has ordered its work before.
  std::optional<DType> dtype;  // Set if the capsule holds its bits as integers.
};

// PyTorch exports only from the current GPU, and its older releases order
// nothing unless they are given a stream.
void AskOnGpu(int gpu, Export& result, nb::object& refusal) {
  result.stream = ValueOrRaise(dlpack::AskProducerOn(gpu, [&](void* stream) {
    result.capsule = AskForCapsule(
        result.producer, refusal, nb::int_(reinterpret_cast<intptr_t>(stream)));
  }));
  // NumPy would copy it through the host, or fail for another reason.
  if (!result.capsule.is_valid()) {
    CallHelper("refuse", {result.producer.ptr(), refusal.ptr()});
  }
}

// Not of a subclass.
bool IsNumPyArray(nb::handle value) {
  static nb::handle array_type;  // Set under the GIL, and never released.
  if (!array_type) array_type = Helper("ndarray").release();
  return value.type().is(array_type);
}

Export ExportOf(nb::handle value, bool as_destination) {
  Export result = {.producer = nb::borrow(value)};
  nb::object refusal = nb::none();
  if (PyCapsule_CheckExact(value.ptr())) {
    result.capsule = result.producer;
  } else if (!IsPlain(value)) {
    if (!IsNumPyArray(value)) {
      const nb::object answer = CallHelper(
          "resolve", {value.ptr(), as_destination ? Py_True : Py_False});
      result.producer = answer[0];
      result.is_torch = nb::cast<bool>(answer[1]);
      if (!answer[2].is_none()) {
        AskOnGpu(nb::cast<int>(answer[2]), result, refusal);
        return result;
      }
    }
    result.capsule = AskForCapsule(result.producer, refusal);
  }
  if (result.capsule.is_valid()) return result;
  const nb::object answer =
      CallHelper(as_destination ? "view_for_dlpack" : "read_for_dlpack",
                 {result.producer.ptr(), refusal.ptr()});
  result = {.producer = answer[0]};
  result.capsule = AskForCapsule(result.producer, refusal);
  if (!answer[1].is_none()) result.dtype = DTypeNamed(nb::str(answer[1]));
  return result;
}

template <typename Managed>
ForeignArray Adopt(std::shared_ptr<Managed> managed, const Export& source) {
  Managed* const raw = managed.get();
  if (source.dtype) raw->array.element = dlpack::ElementOf(*source.dtype);
  if (source.is_torch) {
    managed = {
        MakeSharedUnderGil<TrackedTensor>(source.producer, raw->array, managed),
        raw};
  }
  return ValueOrRaise(ForeignArray::Adopt(std::move(managed), source.stream));
}

}  // namespace

bool IsPlain(nb::handle value) {
  PyObject* const object = value.ptr();
  return PyFloat_CheckExact(object) || PyComplex_CheckExact(object) ||
         PyLong_Check(object) || PyList_Check(object) || PyTuple_Check(object);
}

DType DTypeNamed(const nb::str& name) {
  for (const DType dtype : kTypesWithBytes) {
    if (DTypeName(dtype) == name.c_str()) return dtype;
  }
  Raise(absl::InvalidArgumentError(
      absl::StrCat("the dtype ", name.c_str(), " is not supported")));
}

ForeignArray ImportArray(nb::handle value, bool as_destination) {
  const Export source = ExportOf(value, as_destination);
  if (auto managed = TakeFromCapsule<dlpack::Versioned>(source.capsule)) {
    if (as_destination && managed->major == dlpack::kMajorVersion &&
        (managed->flags & dlpack::kCopiedFlag) != 0) {
      Raise(absl::InvalidArgumentError(
          "out: the array exports only a copy of its memory"));
    }
    return Adopt(std::move(managed), source);
  }
  if (auto managed = TakeFromCapsule<dlpack::Legacy>(source.capsule)) {
    ForeignArray array = Adopt(std::move(managed), source);
    if (HasReadOnlyBuffer(source.producer)) array.MarkReadOnly();
    return array;
  }
  Raise(absl::InvalidArgumentError(
      "the value is not a DLPack capsule, or has been consumed already"));
}

void AnnounceWrite(const void* data) {
  // A copy, since a call of Python's may change the table.
  std::vector<nb::object> tensors;
  for (auto [entry, end] = TrackedTensor::All().equal_range(data); entry != end;
       ++entry) {
    tensors.push_back(nb::borrow(entry->second));
  }
  for (const nb::object& tensor : tensors) {
    CallHelper("announce_write", {tensor.ptr()});
  }
}

}  // namespace pardev::python
