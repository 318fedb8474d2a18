#include "python/src/core/files.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "io/checksum.h"
#include "io/input_file.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/training/safetensors.h"
#include "python/src/core/arguments.h"
#include "python/src/core/device.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/helper_thread.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/tensor.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/snapshot.h"
#include "training/formats/tensor_bytes.h"

namespace pardev::python {
namespace {

using internal::Snapshot;
using Texts = std::map<std::string, std::string>;

// Calls `work` with the options that end it at the timeout, or on a signal.
template <typename Work>
auto Transfer(Timeout timeout, Work work) {
  const absl::Time deadline =
      absl::Now() + ReadTimeout(timeout).value_or(absl::InfiniteDuration());
  std::promise<void> promise;
  // After a signal the program may exit, which would pull TLS from under a
  // transfer. So give that the moment that it needs to stop.
  const absl::Cleanup linger = [ended = promise.get_future()] {
    WithoutGil([&] { ended.wait_for(std::chrono::milliseconds(200)); });
  };
  return ValueOrRaise(CallOnHelperThread(
      [deadline, work = std::move(work),
       promise = std::move(promise)](std::stop_token stop) mutable {
        const absl::Cleanup tell = [&] { promise.set_value(); };
        return work(IoOptions{deadline, std::move(stop)});
      },
      /*must_run=*/true));
}

absl::StatusOr<std::shared_ptr<Device>> DeviceNamed(const std::string& name) {
  PARDEV_ASSIGN_OR_RETURN(const auto context,
                          Context::Create({.cache_limit = 0}));
  return context->FindDevice(name);
}

// One save at a time: Take, and then Write, which any thread may cancel.
class Writer {
 public:
  void Take(const nb::dict& arrays, Texts metadata, bool copy) {
    std::map<std::string, Operand> operands;
    for (const auto& [name, value] : arrays) {
      const auto text = nb::cast<std::string>(name);
      try {
        operands[text] = ReadOperand(value);
      } catch (const nb::python_error& error) {
        if (!error.matches(Helper("Error"))) throw;
        Raise(internal::WithContext(StatusOf(error), internal::Excerpt(text)));
      }
    }
    stop_ = {};
    snapshot_ = ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Snapshot> {
      Safetensors contents = {.metadata = std::move(metadata)};
      for (const auto& [name, operand] : operands) {
        PARDEV_ASSIGN_OR_RETURN(
            const auto device,
            DeviceFor(operand.array ? operand.array->gpu() : std::nullopt));
        PARDEV_ASSIGN_OR_RETURN(contents.tensors[name],
                                operand.Place(*device, {}));
      }
      PARDEV_ASSIGN_OR_RETURN(Snapshot snapshot, Snapshot::Take(contents));
      if (copy) PARDEV_RETURN_IF_ERROR(CopyToArena(snapshot));
      return snapshot;
    }));
  }

  std::string Digest(const std::string& name) const {
    const Snapshot::Value& value = snapshot_.value().values.at(name);
    return WithoutGil([&] {
      return absl::StrCat(value.spec.ToString(), " with CRC ",
                          absl::Hex(internal::ExtendCrc32(0, value.bytes)));
    });
  }

  std::string Write(nb::handle url, std::optional<std::string> if_version,
                    Timeout timeout) {
    auto write = [path = ReadPath(url), if_version = std::move(if_version),
                  snapshot = std::exchange(snapshot_, std::nullopt).value(),
                  stop = stop_](const IoOptions& io) mutable {
      const std::stop_callback signal(io.stop, [&] { stop.request_stop(); });
      return internal::NamingFile(path, [&] {
        return std::exchange(snapshot, {})
            .Write(path, {if_version, {io.deadline, stop.get_token()}});
      });
    };
    return Transfer(timeout, std::move(write));
  }

  void Drop() { snapshot_.reset(); }
  void Cancel() { stop_.request_stop(); }

 private:
  absl::StatusOr<Device*> DeviceFor(std::optional<int> gpu) {
    const std::string name = gpu ? absl::StrCat("gpu:", *gpu) : "cpu:0";
    std::shared_ptr<Device>& device = devices_[name];
    if (device == nullptr) {
      PARDEV_ASSIGN_OR_RETURN(device, DeviceNamed(name));
    }
    return device.get();
  }

  // The memory is kept for the next save, whose copy then takes no page faults.
  absl::Status CopyToArena(Snapshot& snapshot) {
    size_t size = 0;
    for (const auto& [name, value] : snapshot.values)
      size += value.bytes.size();
    if (arena_.tensor.use_count() != 1 || size > arena_size_) {
      arena_ = {};
      PARDEV_ASSIGN_OR_RETURN(Device* const host, DeviceFor(std::nullopt));
      PARDEV_ASSIGN_OR_RETURN(arena_,
                              host->Allocate(internal::BytesSpec(size)));
      arena_size_ = size;
    }
    auto* next = static_cast<std::byte*>(arena_.data);
    for (auto& [name, value] : snapshot.values) {
      std::byte* const begin = next;
      next = std::copy_n(value.bytes.data(), value.bytes.size(), begin);
      value.bytes = {begin, value.bytes.size()};
      value.owner = arena_.tensor;
    }
    return absl::OkStatus();
  }

  std::map<std::string, std::shared_ptr<Device>> devices_;
  Allocation arena_;
  size_t arena_size_ = 0;
  std::optional<Snapshot> snapshot_;
  std::stop_source stop_;
};

nb::tuple LoadFile(nb::handle url,
                   std::optional<std::vector<std::string>> names, bool map,
                   Timeout timeout) {
  using Result = std::pair<Safetensors, std::string>;
  auto load = [path = ReadPath(url), names = std::move(names),
               map](const IoOptions& io) -> absl::StatusOr<Result> {
    PARDEV_ASSIGN_OR_RETURN(const auto host, DeviceNamed("cpu:0"));
    PARDEV_ASSIGN_OR_RETURN(auto file, SafetensorsFile::Open(path, io));
    const std::vector<std::string> wanted = names.value_or(file.names());
    PARDEV_ASSIGN_OR_RETURN(
        Safetensors contents,
        map ? file.Map(*host, wanted) : file.Read(*host, wanted));
    return Result(std::move(contents), file.version());
  };
  const auto [contents, version] = Transfer(timeout, std::move(load));
  const nb::dict tensors;
  for (const auto& [name, tensor] : contents.tensors) {
    tensors[ToStr(name)] = ToPython(tensor);
  }
  return nb::make_tuple(tensors, contents.metadata, version);
}

std::string FileVersion(nb::handle url, Timeout timeout) {
  return Transfer(timeout, [path = ReadPath(url)](const IoOptions& io) {
    return internal::NamingFile(path, [&]() -> absl::StatusOr<std::string> {
      const auto file = internal::InputFile::Open(path, io);
      if (absl::IsNotFound(file.status())) return "";
      PARDEV_RETURN_IF_ERROR(file.status());
      return file->reader().info().version;
    });
  });
}

bool SpansProcesses(nb::handle value) {
  const PyTensor* const own = PyTensor::From(value);
  const auto* const parallel =
      own ? ParallelTensor::From(own->tensor) : nullptr;
  return parallel != nullptr && parallel->parallel_device().global_size() !=
                                    parallel->parallel_device().size();
}

}  // namespace

void DefineFiles(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Writer>(module, "_Writer")
      .def(nb::init<>())
      .def("take", &Writer::Take)
      .def("digest", &Writer::Digest)
      .def("write", &Writer::Write, any, any, any)
      .def("drop", &Writer::Drop)
      .def("cancel", &Writer::Cancel);
  module.def("_load", LoadFile, any, any, any, any)
      .def("_version", FileVersion, any, any)
      .def("_spans_processes", SpansProcesses, any)
      .def(
          "load_file_system_plugin",
          [](nb::handle library) {
            const std::string path = ReadPath(library);
            RaiseIfError(
                WithoutGil([&] { return LoadFileSystemPlugin(path); }));
          },
          nb::arg("library"), Docstring("load_file_system_plugin").c_str());
}

}  // namespace pardev::python
