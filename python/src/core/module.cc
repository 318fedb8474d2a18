// The module pardev._core. Its stub, _core.pyi, documents each call.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/parallel_device.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/device.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/replica.h"
#include "python/src/core/run.h"
#include "python/src/core/session.h"
#include "python/src/core/tensor.h"

namespace pardev::python {
namespace {

using nb::literals::operator""_a;
using Kind = Collective::Kind;

BackendKind ReadBackend(const std::string& name) {
  for (const BackendKind kind : {BackendKind::kSharedMemory, BackendKind::kCuda,
                                 BackendKind::kNccl, BackendKind::kMpi}) {
    if (BackendName(kind) == name) return kind;
  }
  Raise(absl::InvalidArgumentError(
      absl::StrCat("backend is \"", name,
                   "\", but must be shared_memory, cuda, nccl or mpi")));
}

ProcessGroup ReadProcesses(nb::handle communicator) {
  if (nb::hasattr(communicator, "py2f")) {
    return ValueOrRaise(ProcessGroup::FromMpiCommunicator(
        nb::cast<int>(communicator.attr("py2f")())));
  }
  std::string_view name;
  if (!nb::try_cast(communicator, name) ||
      (name != "world" && name != "self")) {
    Raise(absl::InvalidArgumentError(
        "communicator must be \"world\", \"self\" or one of mpi4py's"));
  }
  return name == "self" ? ProcessGroup()
                        : ValueOrRaise(WithoutGil(ProcessGroup::World));
}

void InitDevice(PyDevice* self, const std::vector<std::string>& components,
                Timeout timeout, bool deterministic, bool strict,
                nb::handle communicator,
                const std::optional<std::string>& backend,
                bool native_reductions, int max_pending,
                nb::handle trace_file) {
  ParallelDeviceOptions options = {
      .strict = strict,
      .deterministic = deterministic,
      .native_reductions = native_reductions,
      .timeout = ReadTimeout(timeout).value_or(kDefaultTimeout),
      .max_pending = max_pending};
  if (backend) options.backend = ReadBackend(*backend);
  if (!trace_file.is_none()) {
    const nb::bytes path(
        nb::module_::import_("os").attr("fsencode")(trace_file));
    options.trace_file.assign(path.c_str(), path.size());
  }
  options.processes = ReadProcesses(communicator);
  const PyDevice device(Session::Create(components, options));
  if (device.device().first_rank() == 0) {
    for (const std::string& warning : device.device().warnings()) {
      if (PyErr_WarnEx(PyExc_RuntimeWarning, warning.c_str(), 1) != 0) {
        throw nb::python_error();
      }
    }
  }
  new (self) PyDevice(device);
}

void DefineProperties(nb::class_<PyDevice>& type) {
  using Self = const PyDevice&;
  type.def_prop_ro("components",
                   [](Self self) {
                     nb::list names;
                     for (const auto& component : self.device().components()) {
                       names.append(ToStr(component->name()));
                     }
                     return nb::tuple(names);
                   })
      .def_prop_ro("name", [](Self self) { return self.device().name(); })
      .def_prop_ro("size", [](Self self) { return self.device().size(); })
      .def_prop_ro("first_rank",
                   [](Self self) { return self.device().first_rank(); })
      .def_prop_ro("global_size",
                   [](Self self) { return self.device().global_size(); })
      .def_prop_ro(
          "backend",
          [](Self self) { return ToStr(BackendName(self.device().backend())); })
      .def_prop_ro("device_ids",
                   [](Self self) {
                     return ToPython(ValueOrRaise(self.device().DeviceIds()),
                                     self.session().shared_from_this());
                   })
      .def("__repr__", [](Self self) {
        return absl::StrCat("<pardev.ParallelDevice ", self.device().name(),
                            ">");
      });
}

void DefineCollectives(nb::class_<PyDevice>& type) {
  using Self = const PyDevice&;
  using Op = std::string_view;
  const auto out = "out"_a = nb::none();
  const auto timeout = "timeout"_a = nb::none();
  const auto reducing = [](Kind kind) {
    return
        [kind](Self self, nb::handle x, Op op, nb::handle out, Timeout limit) {
          return self.Collect({kind}, x, out, limit, op);
        };
  };
  const auto moving = [](Kind kind) {
    return [kind](Self self, nb::handle x, nb::handle out, Timeout limit) {
      return self.Collect({kind}, x, out, limit);
    };
  };
  type.def("all_reduce", reducing(Kind::kAllReduce), "x"_a, "op"_a = "sum",
           nb::kw_only(), out, timeout)
      .def("reduce_scatter", reducing(Kind::kReduceScatter), "x"_a,
           "op"_a = "sum", nb::kw_only(), out, timeout)
      .def("all_gather", moving(Kind::kAllGather), "x"_a, nb::kw_only(), out,
           timeout)
      .def("all_to_all", moving(Kind::kAllToAll), "x"_a, nb::kw_only(), out,
           timeout)
      .def(
          "reduce",
          [](Self self, nb::handle x, Op op, int root, nb::handle out,
             Timeout limit) {
            return self.Collect({.kind = Kind::kReduce, .root = root}, x, out,
                                limit, op);
          },
          "x"_a, "op"_a = "sum", "root"_a = 0, nb::kw_only(), out, timeout)
      .def(
          "broadcast",
          [](Self self, nb::handle x, int root, nb::handle out, Timeout limit) {
            return self.Collect({.kind = Kind::kBroadcast, .root = root}, x,
                                out, limit);
          },
          "x"_a, "root"_a = 0, nb::kw_only(), out, timeout)
      .def(
          "send_receive",
          [](Self self, nb::handle x, int to, int source, nb::handle out,
             Timeout limit) {
            return self.Collect(
                {.kind = Kind::kSendReceive, .to = to, .source = source}, x,
                out, limit);
          },
          "x"_a, nb::kw_only(), "to"_a, "source"_a, out, timeout)
      .def("barrier", &PyDevice::Barrier, nb::kw_only(), timeout);
}

void DefineDevice(nb::module_& module) {
  using Self = const PyDevice&;
  const auto timeout = "timeout"_a = nb::none();
  nb::class_<PyDevice> type(module, "ParallelDevice",
                            nb::is_weak_referenceable(),
                            "Several devices as one.");
  type.def("__init__", InitDevice, "components"_a, nb::kw_only(), timeout,
           "deterministic"_a = false, "strict"_a = false,
           "communicator"_a = "world", "backend"_a = nb::none(),
           "native_reductions"_a = false,
           "max_pending"_a = ParallelDeviceOptions().max_pending,
           "trace_file"_a = nb::none())
      .def("pack", &PyDevice::Pack, "values"_a)
      .def("unpack", &PyDevice::Unpack, "x"_a)
      .def(
          "run",
          [](Self self, const nb::callable& function, Timeout limit) {
            return RunFunction(self.session(), function, ReadTimeout(limit));
          },
          "function"_a, nb::kw_only(), timeout)
      .def("execute", &PyDevice::Execute, "op"_a, "inputs"_a = nb::tuple(),
           nb::kw_only(), timeout, "attributes"_a)
      .def("start_execute", &PyDevice::StartExecute, "op"_a,
           "inputs"_a = nb::tuple(), nb::kw_only(), timeout, "attributes"_a)
      .def("cancel_all", [](Self self) { self.session().CancelAll(); })
      .def("synchronize", [](Self self) { self.session().Synchronize(); });
  DefineProperties(type);
  DefineCollectives(type);

  nb::class_<PyExecution>(module, "Execution", nb::is_final(),
                          "An op that has been started.")
      .def("join", &PyExecution::Join)
      .def("cancel", &PyExecution::Cancel)
      .def("done", &PyExecution::IsDone);
}

void DefineModule(nb::module_& module) {
  // What a daemon thread or a sleeping replica holds at exit is no leak.
  nb::set_leak_warnings(false);
  // Were a replica the first to import it, the exit would wait for that thread.
  nb::module_::import_("threading");
  LoadHelpers();
  DefineTensor(module);
  DefineReplica(module);
  DefineDevice(module);
  module.def("gpu_count", [] { return WithoutGil(GpuCount); })
      .def("index_on_host", ProcessGroup::IndexOnHost);
  for (const char* name :
       {"Execution", "ParallelDevice", "Replica", "Tensor"}) {
    module.attr(name).attr("__module__") = "pardev";
  }
}

}  // namespace
}  // namespace pardev::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's signature.
NB_MODULE(_core, module) { pardev::python::DefineModule(module); }
