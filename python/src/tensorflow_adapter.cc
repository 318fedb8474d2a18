// pardev.tensorflow._adapter: registers the device. Once that is done, ops
// reach it through TensorFlow alone.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "hosts/tensorflow/adapter.h"
#include "hosts/tensorflow/registration.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"

namespace pardev::internal::tf {
namespace {

namespace nb = nanobind;

// See pardev/tensorflow/_patches.py for why uneven shapes are numbered.
constexpr int64_t kFirstUnevenMark = int64_t{1} << 36;

// The name of a device, and the shapes of a tensor's components there.
using Shapes = std::pair<std::string, std::vector<std::vector<int64_t>>>;

// Each combination of components' shapes that has been asked for.
class UnevenShapes {
 public:
  static UnevenShapes& Get() {
    static auto* const table = new UnevenShapes;
    return *table;
  }

  int64_t MarkOf(Shapes shapes) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, added] = marks_.emplace(
        std::move(shapes),
        kFirstUnevenMark + static_cast<int64_t>(in_order_.size()));
    if (added) in_order_.push_back(&entry->first);
    return entry->second;
  }

  std::optional<Shapes> Find(int64_t mark) {
    const std::scoped_lock lock(mutex_);
    const int64_t index = mark - kFirstUnevenMark;
    if (index < 0 || std::cmp_greater_equal(index, in_order_.size())) {
      return std::nullopt;
    }
    return *in_order_[index];
  }

 private:
  std::mutex mutex_;
  std::map<Shapes, int64_t> marks_;
  std::vector<const Shapes*> in_order_;
};

// Puts the mark in the first uneven dimension, and 0 in any others.
absl::StatusOr<Shape> MarkUneven(const ParallelTensor& tensor, Shape shape) {
  Shapes shapes = {tensor.device()->name(), {}};
  for (const Tensor& replica : tensor.replicas()) {
    PARDEV_ASSIGN_OR_RETURN(const Shape own, replica->shape());
    shapes.second.emplace_back(own.begin(), own.end());
  }
  const std::string text = ShapeString(shape);
  *std::ranges::find(shape, -1) = UnevenShapes::Get().MarkOf(std::move(shapes));
  std::ranges::replace(shape, -1, 0);
  // TensorFlow aborts if the product of the dimensions overflows.
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(product, size, &product)) {
      return absl::UnimplementedError(absl::StrCat(
          "the components of a tensor of shape ", text,
          " may differ in size only if a row has fewer than 2^26 elements"));
    }
  }
  return shape;
}

std::atomic<uint64_t> main_thread = 0;

// What a signal handler raised during an op. For the main thread only.
nb::python_error* interrupt = nullptr;

bool OnMainThread() {
  return PyThread_get_thread_ident() == main_thread.load();
}

// Runs Python's signal handlers.
bool Interrupted() {
  if (!OnMainThread()) return false;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return false;
  delete std::exchange(interrupt, new nb::python_error());
  return true;
}

void RaiseInterrupt() {
  if (!OnMainThread() || interrupt == nullptr) return;
  const std::unique_ptr<nb::python_error> error(
      std::exchange(interrupt, nullptr));
  throw nb::python_error(std::move(*error));
}

void* Unwrap(nb::handle capsule) {
  void* pointer =
      PyCapsule_GetPointer(capsule.ptr(), PyCapsule_GetName(capsule.ptr()));
  if (pointer == nullptr) throw nb::python_error();
  return pointer;
}

// What Python keeps of a device. TensorFlow's context owns the device itself.
struct Registration {
  std::shared_ptr<ParallelDevice> device;
};

// A device's arguments, once their types have been found right.
struct Arguments {
  std::vector<std::string> components;
  std::string name;
  bool strict;
  double timeout;
  bool deterministic;
  std::optional<std::string> backend;
};

absl::StatusOr<ProcessGroup> FindProcesses(bool join_world,
                                           std::optional<int> communicator) {
  if (communicator) return ProcessGroup::FromMpiCommunicator(*communicator);
  return join_world ? ProcessGroup::World() : ProcessGroup();
}

// Fails the creation that the other processes are waiting for.
void Refuse(bool join_world, std::optional<int> communicator,
            const std::string& cause, double timeout) {
  const absl::StatusOr<ProcessGroup> processes =
      FindProcesses(join_world, communicator);
  if (!processes.ok()) return;
  distributed::RefuseToJoin(*processes, absl::InvalidArgumentError(cause),
                            absl::Seconds(timeout))
      .IgnoreError();
}

Registration Register(nb::handle context, int struct_version,
                      const Arguments& arguments, bool join_world,
                      std::optional<int> communicator,
                      uint64_t main_thread_id) {
  main_thread = main_thread_id;
  auto* const handle = static_cast<TFE_Context*>(Unwrap(context));
  const auto create = [&]() -> absl::StatusOr<std::shared_ptr<ParallelDevice>> {
    const nb::gil_scoped_release unlocked;
    ParallelDeviceOptions options = {
        .name = arguments.name,
        .strict = arguments.strict,
        .deterministic = arguments.deterministic,
        .timeout = absl::Seconds(arguments.timeout)};
    for (const BackendKind kind :
         {BackendKind::kSharedMemory, BackendKind::kCuda, BackendKind::kNccl,
          BackendKind::kMpi}) {
      if (arguments.backend == BackendName(kind)) options.backend = kind;
    }
    PARDEV_ASSIGN_OR_RETURN(options.processes,
                            FindProcesses(join_world, communicator));
    return RegisterAdapter(
        handle, struct_version, arguments.components, std::move(options),
        {.interrupted = Interrupted, .on_uneven = MarkUneven});
  };
  absl::StatusOr<std::shared_ptr<ParallelDevice>> device = create();
  if (device.ok()) return {*std::move(device)};
  const nb::object type = nb::module_::import_("pardev._errors").attr("Error");
  const nb::object error =
      type(absl::StatusCodeToString(device.status().code()),
           std::string(device.status().message()));
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

void Define(nb::module_& module) {
  nb::class_<Registration>(module, "Registration")
      .def_prop_ro("size",
                   [](const Registration& self) { return self.device->size(); })
      .def_prop_ro(
          "first_rank",
          [](const Registration& self) { return self.device->first_rank(); })
      .def_prop_ro(
          "global_size",
          [](const Registration& self) { return self.device->global_size(); })
      .def_prop_ro("backend",
                   [](const Registration& self) {
                     return std::string(BackendName(self.device->backend()));
                   })
      .def_prop_ro("warnings",
                   [](const Registration& self) {
                     const auto& lines = self.device->warnings();
                     return std::vector<std::string>(lines.begin(),
                                                     lines.end());
                   })
      .def(
          "cancel", [](const Registration& self) { self.device->CancelAll(); },
          nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Arguments>(module, "Arguments")
      .def(nb::init<std::vector<std::string>, std::string, bool, double, bool,
                    std::optional<std::string>>(),
           nb::arg("components"), nb::arg("name"), nb::arg("strict"),
           nb::arg("timeout"), nb::arg("deterministic"),
           nb::arg("backend").none());
  module.def("register", Register, nb::arg("context"),
             nb::arg("struct_version"), nb::arg("arguments"),
             nb::arg("join_world"), nb::arg("communicator").none(),
             nb::arg("main_thread"));
  module.def("refuse", Refuse, nb::arg("join_world"),
             nb::arg("communicator").none(), nb::arg("cause"),
             nb::arg("timeout"), nb::call_guard<nb::gil_scoped_release>());
  module.def("raise_interrupt", RaiseInterrupt);
  module.def("struct_version", [](nb::handle custom_device) {
    return *static_cast<const int*>(Unwrap(custom_device));
  });
  module.def("uneven_shapes",
             [](int64_t mark) { return UnevenShapes::Get().Find(mark); });
  module.attr("FIRST_UNEVEN_MARK") = kFirstUnevenMark;
}

}  // namespace
}  // namespace pardev::internal::tf

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's.
NB_MODULE(_adapter, module) { pardev::internal::tf::Define(module); }
