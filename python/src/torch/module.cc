// pardev.torch._link: a Communicator over raw addresses, which needs none of
// PyTorch's headers. _link.pyi documents it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <signal.h>  // NOLINT(modernize-deprecated-headers): for sigaction.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/roster_member.h"
#include "collectives/endpoint.h"
#include "collectives/local_processes/connect.h"
#include "collectives/remote_peers.h"
#include "device_thread/interruptible_wait.h"
#include "device_thread/poller.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/store.h"
#include "pardev/device_thread/status_macros.h"
#include "python/src/core/interpreter.h"

namespace pardev::python::torch {
namespace {

using Address = uintptr_t;
using Rows = std::vector<int64_t>;

void* At(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

TensorSpec SpecOf(uint8_t dtype, nb::handle shape) {
  TensorSpec spec = {static_cast<DType>(dtype)};
  for (const nb::handle size : nb::cast<nb::tuple>(shape)) {
    spec.shape.push_back(nb::cast<int64_t>(size));
  }
  return spec;
}

void RaiseUnlessOk(const absl::Status& status) {
  if (status.ok()) return;
  const absl::string_view message = status.message();
  const nb::object error =
      nb::module_::import_("pardev.torch._errors")
          .attr("Error")(absl::StatusCodeToString(status.code()),
                         nb::bytes(message.data(), message.size())
                             .attr("decode")("utf-8", "backslashreplace"));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// One call into the library, which runs without the GIL and may call back.
class Excursion {
 public:
  // While `body` waits, runs the handlers of signals and `watch`, unless that
  // is None. Raises what a callback raised, or else the error of `body`.
  template <typename Body>
  void Run(nb::handle watch, Body body) {
    const auto ask = [&] {
      return InPython([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        if (!watch.is_none()) Call(watch, {});
      });
    };
    absl::Status status;
    {
      const internal::WaitWatcher watcher(ask);
      const GilRelease release;
      status = body();
    }
    if (raised_) {
      raised_->restore();
      throw nb::python_error();
    }
    RaiseUnlessOk(status);
  }

  // For `body`: calls `callback` under the GIL.
  template <typename Callback>
  absl::Status InPython(Callback callback) {
    if (!raised_) {
      PyGILState_STATE state = {};
      EnterPython([&] { state = PyGILState_Ensure(); });
      try {
        callback();
      } catch (nb::python_error& error) {
        raised_.emplace(std::move(error));
      }
      PyGILState_Release(state);
    }
    return raised_ ? absl::CancelledError(
                         "a rank was interrupted while it waited in a call")
                   : absl::OkStatus();
  }

 private:
  std::optional<nb::python_error> raised_;
};

// PyTorch's store, whose own waits ignore signals.
class TorchStore final : public Store {
 public:
  TorchStore(nb::handle store, Excursion& excursion)
      : store_(store), excursion_(excursion) {}

  absl::Status Set(absl::string_view key, absl::string_view value) override {
    return excursion_.InPython([&] {
      store_.attr("set")(std::string(key),
                         nb::bytes(value.data(), value.size()));
    });
  }

  absl::StatusOr<std::string> Get(absl::string_view key,
                                  absl::Duration timeout) override {
    std::optional<std::string> value;
    internal::Poller poller(internal::Poller::Spin::kNever);
    do {
      PARDEV_RETURN_IF_ERROR(excursion_.InPython([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        const std::vector<std::string> keys = {std::string(key)};
        if (!nb::cast<bool>(store_.attr("check")(keys))) return;
        const nb::bytes bytes(store_.attr("get")(keys[0]));
        value.emplace(bytes.c_str(), bytes.size());
      }));
      if (value) return *std::move(value);
    } while (timeout > absl::ZeroDuration() && poller.Pause(timeout));
    return absl::DeadlineExceededError("the key is not set");
  }

 private:
  nb::handle store_;
  Excursion& excursion_;
};

// nanobind binds a type only once, and pardev._core binds ProcessGroup.
struct Processes {
  ProcessGroup group;
};

Processes ProcessesNamed(const std::string& name, int index, int size) {
  if (size == 1) return {};
  const auto member = internal::distributed::RosterMember::OfThisProcess();
  RaiseUnlessOk(member.status());
  if (*member == nullptr)
    RaiseUnlessOk(absl::FailedPreconditionError(
        "a child of a rank cannot join its job's groups"));
  return {internal::distributed::Connector::MakeGroup(
      internal::local::ConnectorIn(**member, (*member)->generation(), name,
                                   index, size),
      index, size)};
}

struct Transfer {
  bool WaitFor(double seconds) const {
    absl::Duration left = absl::Seconds(seconds);
    return Await(
        [&](absl::Duration slice) {
          return request.WaitFor(
              std::min(slice, std::exchange(left, left - slice)));
        },
        [&] { return left <= absl::ZeroDuration(); });
  }

  int Finish() const {
    RaiseUnlessOk(WithoutGil([&] { return request.Wait(); }));
    return request.source();
  }

  std::shared_ptr<Communicator> communicator;  // Outlives the request.
  Request request;
};

class Link {
 public:
  Link(const Processes& processes, double seconds, nb::object watch)
      : watch_(std::move(watch)) {
    Excursion().Run(watch_, [&] {
      PARDEV_ASSIGN_OR_RETURN(
          auto ends, CreateCommunicators(processes.group, 1,
                                         {{absl::Seconds(seconds)}}));
      communicator_ = std::move(ends[0]);
      return absl::OkStatus();
    });
  }

  // Makes a blocking call.
  template <typename Method, typename... Arguments>
  void Run(Method method, const Arguments&... arguments) {
    Excursion().Run(watch_,
                    [&] { return (*communicator_.*method)(arguments...); });
  }

  template <typename Method>
  Transfer Start(Method method, Address data, const TensorSpec& spec, int peer,
                 int tag) {
    return {communicator_, (*communicator_.*method)(At(data), spec, peer, tag)};
  }

  void SetTimeout(double seconds) {
    endpoint().SetTimeout(absl::Seconds(seconds));
  }

  bool HasFailed() {
    if (auto* const others = endpoint().group().others()) others->Poll();
    return !communicator_->status().ok();
  }

  void Abort(const std::string& code_name, const std::string& message) {
    auto code = absl::StatusCode::kUnauthenticated;
    while (code != absl::StatusCode::kCancelled &&
           absl::StatusCodeToString(code) != code_name) {
      code = static_cast<absl::StatusCode>(static_cast<int>(code) - 1);
    }
    communicator_->Abort({code, message});
  }

 private:
  internal::Endpoint& endpoint() {
    return internal::Endpoint::Of(*communicator_);
  }

  nb::object watch_;
  std::shared_ptr<Communicator> communicator_;
};

std::atomic<int> interrupts = 0;
void (*python_handler)(int) = nullptr;

void CountInterrupt(int number) {
  ++interrupts;
  python_handler(number);
}

void CountInterrupts() {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  void (*const handler)(int) = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL ||
      handler == SIG_IGN || handler == CountInterrupt ||
      (python_handler != nullptr && handler != python_handler)) {
    return;
  }
  python_handler = handler;
  action.sa_handler = CountInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

// Binds a collective that takes an input, an output, a spec and `Rest`.
template <typename... Rest, typename Method>
void DefineCollective(nb::class_<Link>& links, const char* name,
                      Method method) {
  links.def(
      name, [method](Link& link, Address input, Address output, uint8_t dtype,
                     nb::handle shape, const Rest&... rest) {
        link.Run(method, At(input), At(output), SpecOf(dtype, shape), rest...);
      });
}

template <typename Method>
void DefineTransfer(nb::class_<Link>& links, const char* name, Method method) {
  links.def(name, [method](Link& link, Address data, uint8_t dtype,
                           nb::handle shape, int peer, int tag) {
    return link.Start(method, data, SpecOf(dtype, shape), peer, tag);
  });
}

// A Reduction, as an int from Python.
struct ReductionCode {
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator Reduction() const { return value; }

  Reduction value;
};

void DefineModule(nb::module_& module) {
  nb::set_leak_warnings(false);  // What a daemon thread holds is no leak.

  nb::dict dtypes;
  for (const DType dtype : kTypesWithBytes) {
    dtypes[std::string(DTypeName(dtype)).c_str()] = static_cast<int>(dtype);
  }
  module.attr("DTYPES") = dtypes;
  nb::class_<ReductionCode>(module, "Reduction")
      .def_prop_ro("name",
                   [](ReductionCode reduction) {
                     return std::string(ReductionName(reduction));
                   })
      .def("check", [](ReductionCode reduction, uint8_t dtype) {
        RaiseUnlessOk(CheckReduction(reduction, static_cast<DType>(dtype)));
      });
  nb::dict reductions;
  for (const Reduction reduction : kReductions) {
    reductions[std::string(ReductionName(reduction)).c_str()] =
        ReductionCode{reduction};
  }
  module.attr("REDUCTIONS") = reductions;

  module.def("count_interrupts", CountInterrupts);
  module.def("interrupts", [] { return interrupts.load(); });

  nb::class_<Processes>(module, "Processes")
      .def_static("named", ProcessesNamed)
      .def("__init__", [](Processes* self, nb::handle torch_store, int index,
                          int size, double seconds) {
        ProcessGroup processes;
        Excursion excursion;
        excursion.Run(nb::none(), [&] {
          TorchStore store(torch_store, excursion);
          PARDEV_ASSIGN_OR_RETURN(
              processes, ProcessGroup::FromStore(store, index, size,
                                                 absl::Seconds(seconds)));
          return absl::OkStatus();
        });
        new (self) Processes{std::move(processes)};
      });

  nb::class_<Transfer>(module, "Transfer")
      .def("wait_for", &Transfer::WaitFor)
      .def("finish", &Transfer::Finish);

  nb::class_<Link> links(module, "Link");
  links.def(nb::init<const Processes&, double, nb::object>())
      .def("set_timeout", &Link::SetTimeout)
      .def("has_failed", &Link::HasFailed)
      .def("abort", &Link::Abort)
      .def("barrier", [](Link& link) { link.Run(&Communicator::Barrier); });
  using C = Communicator;
  DefineCollective<ReductionCode>(links, "all_reduce", &C::AllReduce);
  DefineCollective<ReductionCode, int>(links, "reduce", &C::Reduce);
  DefineCollective<ReductionCode>(links, "reduce_scatter", &C::ReduceScatter);
  DefineCollective<int>(links, "broadcast", &C::Broadcast);
  DefineCollective<int>(links, "scatter", &C::Scatter);
  DefineCollective<Rows>(links, "all_gather", &C::AllGather);
  DefineCollective<int, Rows>(links, "gather", &C::Gather);
  DefineCollective<Rows, Rows>(links, "all_to_all", &C::AllToAllUneven);
  DefineTransfer(links, "start_send", &C::StartSend);
  DefineTransfer(links, "start_receive", &C::StartReceive);
}

}  // namespace
}  // namespace pardev::python::torch

NB_MODULE(_link, module) { pardev::python::torch::DefineModule(module); }
