#include "python/src/core/processes.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/launch_environment.h"
#include "collectives/distributed/roster_member.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/store.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"
#include "python/src/core/arguments.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/helper_thread.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {
namespace {

using internal::distributed::RosterMember;
using nb::literals::operator""_a;

nb::bytes ToBytes(absl::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

// A store of Python's, for a thread that does not hold the GIL.
class ForeignStore final : public Store {
 public:
  ForeignStore(nb::handle store, std::stop_token stop)
      : store_(store), stop_(std::move(stop)) {}

  absl::Status Set(absl::string_view key, absl::string_view value) override {
    return WithGil([&] {
      Call(store_.attr("set"), {ToStr(key).ptr(), ToBytes(value).ptr()});
    });
  }

  absl::StatusOr<std::string> Get(absl::string_view key,
                                  absl::Duration timeout) override {
    std::optional<std::string> value;
    internal::Poller poller(internal::Poller::Spin::kNever);
    do {
      PARDEV_RETURN_IF_ERROR(WithGil([&] {
        const nb::object found =
            CallHelper("peek", {store_.ptr(), ToStr(key).ptr()});
        if (found.is_none()) return;
        const nb::bytes bytes(found);
        value.emplace(bytes.c_str(), bytes.size());
      }));
      if (value) return *std::move(value);
    } while (poller.Pause(timeout));
    return absl::DeadlineExceededError(
        absl::StrCat("the key \"", key, "\" was not set within ",
                     absl::FormatDuration(timeout)));
  }

 private:
  absl::Status WithGil(absl::FunctionRef<void()> use) const {
    if (stop_.stop_requested() || Py_IsInitialized() == 0) {
      return absl::CancelledError("the caller was interrupted");
    }
    const ReplicaGil gil;
    try {
      use();
      return absl::OkStatus();
    } catch (const nb::python_error& error) {
      return internal::WithContext(StatusOf(error), "the store failed");
    }
  }

  nb::handle store_;
  std::stop_token stop_;
};

void InitGroup(ProcessGroup* self, nb::handle store, int index, int size,
               std::optional<double> timeout) {
  if (!nb::hasattr(store, "set") || !nb::hasattr(store, "get")) {
    Raise(absl::InvalidArgumentError(absl::StrCat(
        "a store needs the methods set and get, which a ",
        nb::inst_name(store).c_str(), " lacks; pardev.FileStore is one")));
  }
  const auto join = [store = MakeSharedUnderGil<nb::object>(nb::borrow(store)),
                     index, size,
                     limit = ReadTimeout(timeout).value_or(kDefaultTimeout)](
                        std::stop_token stop) {
    ForeignStore foreign(*store, std::move(stop));
    return ProcessGroup::FromStore(foreign, index, size, limit);
  };
  new (self)
      ProcessGroup(ValueOrRaise(CallOnHelperThread(join, /*must_run=*/false)));
}

// pardev.FileStore.
class PyFileStore {
 public:
  explicit PyFileStore(nb::handle folder)
      : store_(ValueOrRaise(CreateFileStore(ReadPath(folder)))) {}

  void Set(const std::string& key, const nb::bytes& value) const {
    const absl::string_view bytes(value.c_str(), value.size());
    RaiseIfError(WithoutGil([&] { return store_->Set(key, bytes); }));
  }

  std::optional<nb::bytes> Get(const std::string& key) const {
    absl::StatusOr<std::string> value =
        WithoutGil([&] { return store_->Get(key, absl::ZeroDuration()); });
    if (absl::IsDeadlineExceeded(value.status())) return std::nullopt;
    return ToBytes(ValueOrRaise(std::move(value)));
  }

 private:
  std::shared_ptr<Store> store_;
};

bool IsText(nb::handle value, std::string_view text) {
  std::string_view own;
  return nb::try_cast(value, own) && own == text;
}

// The group that the arguments most likely meant, even if they are wrong.
absl::StatusOr<ProcessGroup> GuessProcesses(nb::handle communicator,
                                            nb::handle processes) {
  if (nb::isinstance<ProcessGroup>(processes) && nb::inst_ready(processes)) {
    return *nb::inst_ptr<ProcessGroup>(processes);
  }
  if (nb::hasattr(communicator, "py2f")) {
    return ProcessGroup::FromMpiCommunicator(
        nb::cast<int>(communicator.attr("py2f")()));
  }
  if (IsText(communicator, "self")) return ProcessGroup();
  return WithoutGil(ProcessGroup::World);
}

// Only where the launcher does not say must the processes meet, which blocks.
int IndexOnHost() {
  if (!internal::distributed::LaunchedIndexOnHost()) {
    RaiseIfError(WithoutGil(ProcessGroup::World).status());
  }
  return ProcessGroup::IndexOnHost();
}

bool RejoinAfter(nb::handle exception, std::optional<double> timeout) {
  const absl::Status error = StatusOfException(exception);
  const auto rejoin =
      [error, limit = ReadTimeout(timeout).value_or(kDefaultTimeout)](
          const std::stop_token& /*stop*/) { return Rejoin(error, limit); };
  const absl::Status status = CallOnHelperThread(rejoin, /*must_run=*/true);
  if (status == error) return false;
  RaiseIfError(status);
  return true;
}

nb::object EnterRoster() {
  const RosterMember* const member =
      ValueOrRaise(WithoutGil(RosterMember::OfThisProcess));
  if (member == nullptr) return nb::none();
  return nb::make_tuple(member->rank(), member->roster().size,
                        member->generation());
}

void CheckGeneration(uint32_t generation) {
  if (const RosterMember* member = ValueOrRaise(RosterMember::OfThisProcess()))
    RaiseIfError(member->Check(generation));
}

}  // namespace

ProcessGroup ReadProcesses(nb::handle communicator, nb::handle processes) {
  const bool is_default = IsText(communicator, "world");
  if (!is_default && !IsText(communicator, "self") &&
      !nb::hasattr(communicator, "py2f")) {
    Raise(absl::InvalidArgumentError(
        "communicator must be \"world\", \"self\" or one of mpi4py's"));
  }
  if (!processes.is_none() &&
      !(is_default && nb::isinstance<ProcessGroup>(processes) &&
        nb::inst_ready(processes))) {
    Raise(
        absl::InvalidArgumentError("processes must be a pardev.ProcessGroup, "
                                   "and come without a communicator"));
  }
  return ValueOrRaise(GuessProcesses(communicator, processes));
}

void RefuseCreation(const nb::kwargs& keywords, const nb::python_error& error) {
  const absl::StatusOr<ProcessGroup> processes =
      GuessProcesses(keywords.get("communicator", nb::none()),
                     keywords.get("processes", nb::none()));
  if (!processes.ok() || processes->size() == 1) return;
  double seconds = 0;
  const bool has_timeout =
      nb::try_cast(keywords.get("timeout", nb::none()), seconds) && seconds > 0;
  absl::Status cause = StatusOf(error);
  if (absl::IsUnknown(cause))
    cause = absl::InvalidArgumentError(cause.message());
  const auto refuse = [group = *processes, cause,
                       timeout = has_timeout ? absl::Seconds(seconds)
                                             : kDefaultTimeout](
                          const std::stop_token& /*stop*/) {
    return internal::distributed::RefuseToJoin(group, cause, timeout);
  };
  CallOnHelperThread(refuse, /*must_run=*/true).IgnoreError();
}

void DefineProcesses(nb::module_& module) {
  DocumentedClass<PyFileStore>(module, "FileStore", nb::is_final())
      .Method(
          "__init__",
          [](PyFileStore* self, nb::handle folder) {
            new (self) PyFileStore(folder);
          },
          "folder"_a)
      .Method("set", &PyFileStore::Set, "key"_a, "value"_a)
      .Method("get", &PyFileStore::Get, "key"_a);
  DocumentedClass<ProcessGroup>(module, "ProcessGroup", nb::is_final())
      .Method("__init__", InitGroup, "store"_a, "index"_a, "size"_a,
              nb::kw_only(), "timeout"_a = nb::none())
      .Property("index", &ProcessGroup::index)
      .Property("size", &ProcessGroup::size);
  module.def("index_on_host", IndexOnHost, Docstring("index_on_host").c_str());
  module.def("_rejoin", RejoinAfter, nb::arg(), nb::arg().none(),
             Docstring("_rejoin").c_str());
  module.def("_enter_roster", EnterRoster, Docstring("_enter_roster").c_str());
  module.def("_check_generation", CheckGeneration,
             Docstring("_check_generation").c_str());
}

}  // namespace pardev::python
