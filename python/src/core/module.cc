// The module pardev._core. Its stub, _core.pyi, documents each call.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/parallel_device.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/device.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/files.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/processes.h"
#include "python/src/core/replica.h"
#include "python/src/core/request.h"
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

template <typename Result, typename... Arguments>
auto IfOpen(Result (PyDevice::*method)(Arguments...) const) {
  return [method](const DeviceHandle& self, Arguments... arguments) {
    return (self.Open().*method)(arguments...);
  };
}

// The arguments of ParallelDevice, once this process has found them valid.
struct Creation {
  std::shared_ptr<Context> context;
  std::vector<std::string> components;
  ParallelDeviceOptions options;
};

void ReadCreation(Creation* self, std::vector<std::string> components,
                  Timeout timeout, bool deterministic, bool strict,
                  nb::handle communicator, nb::handle processes,
                  const std::optional<std::string>& backend,
                  bool native_reductions, int max_pending,
                  nb::handle trace_file, size_t cache_limit) {
  ParallelDeviceOptions options = {
      .strict = strict,
      .deterministic = deterministic,
      .native_reductions = native_reductions,
      .timeout = ReadTimeout(timeout).value_or(kDefaultTimeout),
      .max_pending = max_pending};
  if (backend) options.backend = ReadBackend(*backend);
  if (!trace_file.is_none()) options.trace_file = ReadPath(trace_file);
  options.processes = ReadProcesses(communicator, processes);
  new (self)
      Creation{ValueOrRaise(Context::Create({.cache_limit = cache_limit})),
               std::move(components), std::move(options)};
}

// Takes any arguments, so that a TypeError too fails the creation in the other
// processes, which would otherwise pair it with this one's next.
void InitDevice(DeviceHandle* self, const nb::args& arguments,
                const nb::kwargs& keywords) {
  nb::object read;
  try {
    read = nb::type<Creation>()(*arguments, **keywords);
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_Exception)) RefuseCreation(keywords, error);
    throw;
  }
  const Creation& creation = *nb::inst_ptr<Creation>(read);
  std::shared_ptr<Session> session =
      Session::Create(creation.context, creation.components, creation.options);
  if (session->device().first_rank() == 0) {
    for (const std::string& warning : session->device().warnings()) {
      if (PyErr_WarnEx(PyExc_RuntimeWarning, warning.c_str(), 1) != 0) {
        throw nb::python_error();
      }
    }
  }
  new (self) DeviceHandle(std::move(session));
}

void DefineProperties(DocumentedClass<DeviceHandle>& type) {
  using Self = const DeviceHandle&;
  type.Property("components",
                [](Self self) {
                  nb::list names;
                  const PyDevice open = self.Open();
                  for (const auto& component : open.device().components()) {
                    names.append(ToStr(component->name()));
                  }
                  return nb::tuple(names);
                })
      .Property("name", [](Self self) { return self.Open().device().name(); })
      .Property("size", [](Self self) { return self.Open().device().size(); })
      .Property("first_rank",
                [](Self self) { return self.Open().device().first_rank(); })
      .Property("global_size",
                [](Self self) { return self.Open().device().global_size(); })
      .Property("backend",
                [](Self self) {
                  return ToStr(BackendName(self.Open().device().backend()));
                })
      .Property("device_ids",
                [](Self self) {
                  return ToPython(
                      ValueOrRaise(self.Open().device().DeviceIds()),
                      self.Open().session().shared_from_this());
                })
      .Property("closed", &DeviceHandle::closed)
      .Method("__repr__", [](Self self) -> std::string {
        if (self.closed()) return "<pardev.ParallelDevice, closed>";
        return absl::StrCat("<pardev.ParallelDevice ",
                            self.Open().device().name(), ">");
      });
}

void DefineCollectives(DocumentedClass<DeviceHandle>& type) {
  using Self = const DeviceHandle&;
  using Op = std::string_view;
  const auto out = "out"_a = nb::none();
  const auto timeout = "timeout"_a = nb::none();
  const auto reducing = [](Kind kind) {
    return
        [kind](Self self, nb::handle x, Op op, nb::handle out, Timeout limit) {
          return self.Open().Collect({kind}, x, out, limit, op);
        };
  };
  const auto rooted = [](Kind kind) {
    return [kind](Self self, nb::handle x, int root, nb::handle out,
                  Timeout limit) {
      return self.Open().Collect({.kind = kind, .root = root}, x, out, limit);
    };
  };
  type.Method("all_reduce", reducing(Kind::kAllReduce), "x"_a, "op"_a = "sum",
              nb::kw_only(), out, timeout)
      .Method("reduce_scatter", reducing(Kind::kReduceScatter), "x"_a,
              "op"_a = "sum", nb::kw_only(), out, timeout)
      .Method(
          "all_gather",
          [](Self self, nb::handle x, nb::handle out, Timeout limit) {
            return self.Open().Collect({Kind::kAllGather}, x, out, limit);
          },
          "x"_a, nb::kw_only(), out, timeout)
      .Method(
          "all_to_all",
          [](Self self, nb::handle x, nb::handle send_rows, nb::handle out,
             Timeout limit) {
            return self.Open().Collect({Kind::kAllToAll}, x, out, limit, "sum",
                                       send_rows);
          },
          "x"_a, nb::kw_only(), "send_rows"_a = nb::none(), out, timeout)
      .Method(
          "reduce",
          [](Self self, nb::handle x, Op op, int root, nb::handle out,
             Timeout limit) {
            return self.Open().Collect({.kind = Kind::kReduce, .root = root}, x,
                                       out, limit, op);
          },
          "x"_a, "op"_a = "sum", "root"_a = 0, nb::kw_only(), out, timeout)
      .Method("broadcast", rooted(Kind::kBroadcast), "x"_a, "root"_a = 0,
              nb::kw_only(), out, timeout)
      .Method("gather", rooted(Kind::kGather), "x"_a, "root"_a = 0,
              nb::kw_only(), out, timeout)
      .Method("scatter", rooted(Kind::kScatter), "x"_a, "root"_a = 0,
              nb::kw_only(), out, timeout)
      .Method(
          "send_receive",
          [](Self self, nb::handle x, int to, int source, nb::handle out,
             Timeout limit) {
            return self.Open().Collect(
                {.kind = Kind::kSendReceive, .to = to, .source = source}, x,
                out, limit);
          },
          "x"_a, nb::kw_only(), "to"_a, "source"_a, out, timeout)
      .Method("barrier", IfOpen(&PyDevice::Barrier), nb::kw_only(), timeout);
}

void DefineDevice(nb::module_& module) {
  using Self = const DeviceHandle&;
  const auto timeout = "timeout"_a = nb::none();
  const nb::object read =
      nb::class_<Creation>(module, "_Creation")
          .def("__init__", ReadCreation, "components"_a, nb::kw_only(), timeout,
               "deterministic"_a = false, "strict"_a = false,
               "communicator"_a = "world", "processes"_a = nb::none(),
               "backend"_a = nb::none(), "native_reductions"_a = false,
               "max_pending"_a = ParallelDeviceOptions().max_pending,
               "trace_file"_a = nb::none(),
               "cache_limit"_a = ContextOptions().cache_limit)
          .attr("__init__");
  const std::string signature =
      absl::StrCat("def ", nb::str(read.attr("__doc__")).c_str());
  DocumentedClass<DeviceHandle> type(module, "ParallelDevice",
                                     nb::is_weak_referenceable());
  type.Method("__init__", InitDevice, nb::sig(signature.c_str()))
      .Method("pack", IfOpen(&PyDevice::Pack), "values"_a)
      .Method("unpack", IfOpen(&PyDevice::Unpack), "x"_a)
      .Method(
          "run",
          [](Self self, const nb::callable& function, Timeout limit) {
            return RunFunction(self.Open().session(), function,
                               ReadTimeout(limit));
          },
          "function"_a, nb::kw_only(), timeout)
      .Method("execute", IfOpen(&PyDevice::Execute), "op"_a,
              "inputs"_a = nb::tuple(), nb::kw_only(), timeout, "attributes"_a)
      .Method("start_execute", IfOpen(&PyDevice::StartExecute), "op"_a,
              "inputs"_a = nb::tuple(), nb::kw_only(), timeout, "attributes"_a)
      .Method("cancel_all",
              [](Self self) {
                if (!self.closed()) self.Open().session().CancelAll();
              })
      .Method("empty_cache",
              [](Self self) { self.Open().session().EmptyCache(); })
      .Method("close", &DeviceHandle::Close)
      .Method("__enter__",
              [](nb::pointer_and_handle<DeviceHandle> self) {
                self.p->Open();
                return nb::borrow(self.h);
              })
      .Method("__exit__", [](DeviceHandle& self,
                             const nb::args& /*exception*/) { self.Close(); })
      .Method("synchronize",
              [](Self self) { self.Open().session().Synchronize(); });
  DefineProperties(type);
  DefineCollectives(type);

  DocumentedClass<PyExecution>(module, "Execution", nb::is_final())
      .Method("join", &PyExecution::Join)
      .Method("cancel", &PyExecution::Cancel)
      .Method("done", &PyExecution::IsDone);
}

void DefineModule(nb::module_& module) {
  // What a daemon thread or a sleeping replica holds at exit is no leak.
  nb::set_leak_warnings(false);
  // Were a replica the first to import it, the exit would wait for that thread.
  nb::module_::import_("threading");
  LoadHelpers();
  DefineTensor(module);
  DefineProcesses(module);
  DefineRequest(module);
  DefineReplica(module);
  DefineDevice(module);
  DefineFiles(module);
  module
      .def(
          "gpu_count", [] { return WithoutGil(GpuCount); },
          Docstring("gpu_count").c_str())
      .def("_stop_runs", StopRunsAtExit);
  module.attr("__version__") = PARDEV_VERSION;
}

}  // namespace
}  // namespace pardev::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's signature.
NB_MODULE(_core, module) { pardev::python::DefineModule(module); }
