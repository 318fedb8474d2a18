#include "pardev/hosts/eager/context.h"

#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/distributed/join.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "hosts/eager/builtin_ops.h"
#include "hosts/eager/cpu/cpu_device.h"
#include "hosts/eager/cuda/gpu_support.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/device_name.h"
#include "hosts/eager/op_registry.h"
#include "hosts/eager/variable.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

using internal::DeviceName;

// Returns the canonical form of a name that a custom device may have.
absl::StatusOr<std::string> CustomName(absl::string_view text) {
  PARDEV_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  if (!name.index) {
    return absl::InvalidArgumentError(
        absl::StrCat("the device name ", internal::Quoted(text),
                     " is incomplete; give it an index, as in custom:0"));
  }
  if (name.type == "CPU" || name.type == "GPU") {
    return absl::AlreadyExistsError(absl::StrCat(
        name.Canonical(),
        " is the name of a built-in device; choose another, such as custom:0"));
  }
  return name.Canonical();
}

absl::StatusOr<Device*> PlaceByInputs(const Op& op,
                                      absl::Span<const Tensor> inputs,
                                      Device* fallback) {
  Device* custom = nullptr;
  Device* of_variable = nullptr;
  for (const Tensor& input : inputs) {
    if (input == nullptr) {
      return internal::WithContext(internal::CheckNotNull(input), op.name);
    }
    if (internal::DenseTensor::From(input) != nullptr) continue;
    Device* device = input->device().get();
    if (internal::Variable::From(input) != nullptr) {
      if (of_variable == nullptr) of_variable = device;
    } else if (custom == nullptr) {
      custom = device;
    } else if (custom != device) {
      return absl::InvalidArgumentError(absl::StrCat(
          op.name, " has inputs on two different custom devices, ",
          custom->name(), " and ", device->name(), "; copy them to one first"));
    }
  }
  if (custom != nullptr && custom->traits().needs_explicit_placement) {
    return absl::InternalError(absl::StrCat(
        op.name, " has an input on ", custom->name(),
        ", so it must be placed on the parallel device explicitly"));
  }
  if (custom != nullptr) return custom;
  if (of_variable != nullptr) return of_variable;
  return inputs.empty() ? fallback : inputs.front()->device().get();
}

}  // namespace

struct Context::State {
  ContextOptions options;
  internal::ForkGuard fork_guard;
  std::shared_ptr<internal::OpRegistry> registry =
      std::make_shared<internal::OpRegistry>();
  std::shared_ptr<Device> default_device;

  std::mutex mutex;
  std::shared_ptr<internal::gpu::LateErrors> late_errors;
  // By canonical name. Declared last, so that a parallel device's pending work
  // is cancelled before the ops that it runs are gone.
  std::unordered_map<std::string, std::shared_ptr<Device>> devices;
};

Context::Context(std::unique_ptr<State> state) : state_(std::move(state)) {}

Context::~Context() {
  // Another thread may have been changing the state at the moment of the fork.
  if (state_->fork_guard.forked()) std::ignore = state_.release();
}

absl::StatusOr<std::unique_ptr<Context>> Context::Create(
    const ContextOptions& options) {
  // Builds the table now, rather than on a replica's thread during a fork().
  internal::FindBuiltinOp("");
  auto state = std::make_unique<State>();
  state->options = options;
  std::unique_ptr<Context> context(new Context(std::move(state)));
  PARDEV_ASSIGN_OR_RETURN(context->state_->default_device,
                          context->FindDevice("cpu:0"));
  return context;
}

absl::StatusOr<std::shared_ptr<Device>> Context::FindDevice(
    absl::string_view name) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  PARDEV_ASSIGN_OR_RETURN(const DeviceName parsed, DeviceName::Parse(name));
  const std::string canonical = parsed.Canonical();
  const std::scoped_lock lock(state_->mutex);
  if (const auto found = state_->devices.find(canonical);
      found != state_->devices.end()) {
    return found->second;
  }
  if (parsed.IsLocal() && parsed.type == "GPU") {
    PARDEV_ASSIGN_OR_RETURN(
        std::shared_ptr<Device> device,
        internal::gpu::CreateDevice(parsed.index.value_or(0), state_->registry,
                                    state_->options.memory_limit,
                                    state_->late_errors));
    state_->devices.emplace(canonical, device);
    return device;
  }
  if (!parsed.IsLocal() || parsed.type != "CPU" ||
      parsed.index.value_or(0) >= kMaxDevices) {
    return absl::NotFoundError(absl::StrCat(
        "unknown device ", internal::Quoted(name),
        "; there are cpu:0 to cpu:", kMaxDevices - 1,
        " in this process, its GPUs, and any that it has registered"));
  }
  std::shared_ptr<Device> device = std::make_shared<internal::CpuDevice>(
      canonical, state_->registry, state_->options.memory_limit,
      state_->options.cache_limit);
  state_->devices.emplace(canonical, device);
  return device;
}

absl::Status Context::RegisterDevice(absl::string_view name,
                                     std::shared_ptr<Device> device) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  if (device == nullptr) {
    return absl::InvalidArgumentError("the device is null");
  }
  PARDEV_ASSIGN_OR_RETURN(const std::string canonical, CustomName(name));
  const std::scoped_lock lock(state_->mutex);
  std::shared_ptr<Device>& slot = state_->devices[canonical];
  if (slot != nullptr) {
    return absl::AlreadyExistsError(
        absl::StrCat("a device is already registered as ", canonical));
  }
  slot = std::move(device);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ParallelDevice>> Context::CreateParallelDevice(
    absl::string_view name, absl::Span<const std::string> components,
    ParallelDeviceOptions options) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  std::vector<std::shared_ptr<Device>> devices;
  const absl::Status found = [&] {
    PARDEV_ASSIGN_OR_RETURN(options.name, CustomName(name));
    // Refuses before a second device can open the first one's trace file.
    if (FindDevice(name).ok()) {
      return absl::AlreadyExistsError(
          absl::StrCat("a device is already registered as ", options.name));
    }
    for (const std::string& component : components) {
      PARDEV_ASSIGN_OR_RETURN(devices.emplace_back(), FindDevice(component));
    }
    return absl::OkStatus();
  }();
  if (!found.ok()) {
    return internal::distributed::RefuseToJoin(options.processes, found,
                                               options.timeout);
  }
  PARDEV_ASSIGN_OR_RETURN(
      std::shared_ptr<ParallelDevice> device,
      ParallelDevice::Create(std::move(devices), std::move(options)));
  PARDEV_RETURN_IF_ERROR(RegisterDevice(name, device));
  return device;
}

absl::Status Context::RegisterOp(absl::string_view name,
                                 ShapeFunction shape_function) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  if (!shape_function) {
    return absl::InvalidArgumentError("the shape function is empty");
  }
  return state_->registry->Add(name,
                               {.shape_function = std::move(shape_function)});
}

absl::Status Context::RegisterFunction(absl::string_view name,
                                       Function function) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  if (!function) return absl::InvalidArgumentError("the function is empty");
  return state_->registry->Add(name, {.function = std::move(function)});
}

absl::Status Context::RegisterKernel(absl::string_view name, DeviceType type,
                                     Kernel kernel) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  if (!kernel) return absl::InvalidArgumentError("the kernel is empty");
  if (type > DeviceType::kGpu) {
    return absl::InvalidArgumentError("the device type is unknown");
  }
  return state_->registry->AddKernel(name, type, std::move(kernel));
}

absl::StatusOr<Tensors> Context::Execute(const Op& op,
                                         absl::Span<const Tensor> inputs) {
  PARDEV_RETURN_IF_ERROR(state_->fork_guard.Check());
  PARDEV_ASSIGN_OR_RETURN(
      Device* device, PlaceByInputs(op, inputs, state_->default_device.get()));
  return internal::CatchExceptions([&] { return device->Execute(op, inputs); });
}

absl::StatusOr<Tensors> Context::Execute(const Op& op,
                                         absl::Span<const Tensor> inputs,
                                         absl::string_view device) {
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<Device> found,
                          FindDevice(device));
  // A parallel device checks for itself, and tells its other processes.
  for (const Tensor& input : inputs) {
    if (input == nullptr &&
        dynamic_cast<ParallelDevice*>(found.get()) == nullptr) {
      return internal::WithContext(internal::CheckNotNull(input), op.name);
    }
  }
  return internal::CatchExceptions([&] { return found->Execute(op, inputs); });
}

}  // namespace pardev
